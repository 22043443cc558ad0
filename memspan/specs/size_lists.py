"""Lists and doubling ranges of sizes, such as `256,512,1k` and `256..4k`."""

import re
from collections.abc import Iterable
from itertools import pairwise

from memspan.specs.sizes import format_size, parse_size


def split_sizes(text: str) -> list[str]:
    """Return the items of `text`, with ranges expanded. Raise ValueError for probable thousands separators."""
    if grouped_number := _find_grouped_number(text):
        groups = grouped_number.split(",")
        list_reading = f"for {len(groups)} sizes write '{', '.join(groups)}', with spaces"
        raise ValueError(
            f"{grouped_number} can be one number or a list, because commas separate sizes: for one size write "
            f"{''.join(groups)}; {list_reading}"
        )
    items = re.findall(r"[^,;\s]+(?: [kmg](?:i?b)?\b)?", re.sub(r"\s*\.\.\s*", "..", text), re.IGNORECASE)
    return [size for item in items for size in (_expand_range(item) if ".." in item else [item])]


def format_sizes(sizes: Iterable[int]) -> str:
    """Return text that `split_sizes` reads as `sizes`."""
    texts = list(map(format_size, sizes))
    return (", " if _find_grouped_number(",".join(texts)) else ",").join(texts)


def _expand_range(text: str) -> list[str]:
    """Double the start until it reaches the end. Both bounds are included."""
    size, end = map(parse_size, text.split("..", 1))
    if size > end:
        raise ValueError(f"the range {text} must start at its smaller bound")
    sizes = []
    while size < end:
        sizes.append(size)
        size *= 2
    return list(map(format_size, [*sizes, end]))


def _find_grouped_number(text: str) -> str | None:
    """Return digits that probably have thousands separators, as 65,536 and 2,500 do, unlike 256,512 and 50,100."""
    for match in re.finditer(r"(?<![\w.])(?=(\d{1,3}(?:,\d{3}){1,3})(?![\w.]))", text):
        groups = match[1].split(",")
        is_whole_item = "," not in text[match.start(1) - 1 : match.start(1)] + text[match.end(1) : match.end(1) + 1]
        for index, (left, right) in enumerate(pairwise(groups)):
            if right.startswith("0"):
                return match[1]
            if int(right).bit_count() == 1:  # a power of two is a plausible size after any other
                continue
            if int(left + right) % 512 == 0:
                return match[1] if is_whole_item and len(groups) == index + 2 else f"{left},{right}"
            is_round = int(right) % 10 == 0 or int(right) % 32 == 0
            if is_whole_item and len(groups) == 2 and (not is_round or int(right) > 20 * int(left)):
                return match[1]
    return None
