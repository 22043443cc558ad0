"""Orders prompts for an engine with an automatic prefix cache, which is populated only when a request ends."""

from collections.abc import Sequence
from itertools import groupby

_MIN_SHARED_PREFIX_CHARACTERS = 2000


def plan_warm_up_rounds(texts: Sequence[str]) -> list[list[int]]:
    """Return rounds of indices into `texts`. One prompt of each shared prefix is sent first, to populate the cache."""

    def get_prefix(index: int) -> str:
        return texts[index][:_MIN_SHARED_PREFIX_CHARACTERS]

    first_indices: list[int] = []
    later_indices: list[int] = []
    for prefix, indices in groupby(sorted(range(len(texts)), key=get_prefix), get_prefix):
        first_index, *other_indices = indices
        first_indices.append(first_index)
        (later_indices if len(prefix) == _MIN_SHARED_PREFIX_CHARACTERS else first_indices).extend(other_indices)
    return [sorted(indices) for indices in (first_indices, later_indices) if indices]
