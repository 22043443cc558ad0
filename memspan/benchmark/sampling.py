"""Seeded, nested sampling of questions, in proportion to their types."""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Sequence

# The `Selection.variant` under --lengths, which separates those rows from the rows of unchanged histories.
LENGTHS_VARIANT = "lengths"
# A `Selection.format1_variant` that no stored part has, for a `limit` under which format 1 drew another sample.
RESAMPLED_VARIANT = "resampled"


def sample_stratified[Item](
    items: Sequence[Item], limit: int | None, seed: int, get_type_and_id: Callable[[Item], tuple[str, str]]
) -> list[Item]:
    """Return the first `limit` items of a seeded order that does not depend on the order of `items`.

    In every prefix of that order, each type's count differs from its proportional share by less than 1.
    This is Tijdeman's solution of the chairman assignment problem: each item has an earliest and a latest position,
    and the available item with the smallest latest position is taken next.
    """
    shuffled_items = sorted(items, key=lambda item: random.Random(f"{seed}/{get_type_and_id(item)[1]}").random())
    item_types = [get_type_and_id(item)[0] for item in shuffled_items]
    type_sizes, type_ranks = Counter(item_types), Counter[str]()
    scale = max(2 * len(type_sizes) - 2, 2)  # a count deviates from its share by at most 1 - 1 / scale
    position_bounds = []
    for item_index, item_type in enumerate(item_types):
        scaled_rank, divisor = type_ranks[item_type] * scale, type_sizes[item_type] * scale
        earliest_position = (scaled_rank + 1) * len(items) / divisor
        latest_position = (scaled_rank + scale - 1) * len(items) / divisor
        position_bounds.append((earliest_position, latest_position, item_index))
        type_ranks[item_type] += 1
    position_bounds.sort(reverse=True)
    available_items: list[tuple[float, int]] = []
    sample = []
    for position in range(1, len(items) + 1)[:limit]:
        while position_bounds and position_bounds[-1][0] <= position:
            heapq.heappush(available_items, position_bounds.pop()[1:])
        sample.append(shuffled_items[heapq.heappop(available_items)[1]])
    return sample
