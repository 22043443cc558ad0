"""Model-generated key expansions and question date ranges. Neither has access to gold."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, timedelta
from typing import Literal

from memspan.backbones.base import Completion, Prompt
from memspan.errors import CallFailed
from memspan.events import Question, Session, Turn
from memspan.memory_strategies import templates
from memspan.memory_strategies.retrieval.document_store import Item
from memspan.memory_strategies.retrieval.index import Key, get_user_turns
from memspan.text.transcript import render

Expansion = Literal["summary", "keyphrases", "facts"]
Join = Literal["merge", "separate", "replace"]
GenerateFunction = Callable[[Sequence[Prompt]], list[Completion]]
DateRange = tuple[date, date]

_DATE_PATTERN = re.compile(r"(\d{4})[/-](\d\d?)[/-](\d\d?)")
_DATE_MARGIN = timedelta(days=2)
_MIN_SPLIT_CHARACTERS = 200


def generate_expanded_keys(keys: list[Key], kind: Expansion, join: Join, generate: GenerateFunction) -> list[list[Key]]:
    # The prompt omits the date, so a session that recurs with other dates is expanded only once.
    texts = [render(Session("", None, get_user_turns(key) if kind == "facts" else key)) for key in keys]
    keys_by_item: list[list[Key]] = []
    for key, expansion in zip(keys, _generate_expansions(texts, kind, generate), strict=True):
        expansion_key = (Turn("user", expansion),)
        keys_by_join: dict[Join, list[Key]] = {
            "merge": [expansion_key + key],
            "separate": [key, expansion_key],
            "replace": [expansion_key],
        }
        keys_by_item.append(keys_by_join[join] if expansion else [key])  # an empty expansion keeps the original key
    return keys_by_item


def _generate_expansions(texts: list[str], kind: Expansion, generate: GenerateFunction) -> list[str]:
    expansions = []
    for text, reply in zip(
        texts, generate([templates.build_expansion_prompt(text, kind) for text in texts]), strict=True
    ):
        if reply.status == "overflow" and len(text) > _MIN_SPLIT_CHARACTERS:
            split_index = text.find(" ", len(text) // 2, len(text) * 3 // 4) + 1 or len(text) // 2
            expansions.append(
                "\n".join(_generate_expansions([text[:split_index], text[split_index:]], kind, generate)).strip()
            )
        else:
            expansions.append(_get_completion_text(reply))
    return expansions


def infer_date_ranges(questions: Sequence[Question], generate: GenerateFunction) -> list[DateRange | None]:
    return [
        _parse_date_range(_get_completion_text(reply))
        for reply in generate([templates.build_date_range_prompt(question) for question in questions])
    ]


def prioritise_date_range(ranking: Iterable[Item], date_range: DateRange | None) -> Iterator[Item]:
    def is_outside_range(item: Item) -> bool:
        timestamp = item.session.date
        return not (date_range and timestamp and date_range[0] <= timestamp.date() <= date_range[1])

    return iter(ranking if date_range is None else sorted(ranking, key=is_outside_range))


def _parse_date_range(reply: str) -> DateRange | None:
    try:
        dates = [date(*map(int, date_fields)) for date_fields in _DATE_PATTERN.findall(reply)]
        return (min(dates) - _DATE_MARGIN, max(dates) + _DATE_MARGIN) if dates else None
    except (ValueError, OverflowError):  # an invalid date yields no range
        return None


def _get_completion_text(reply: Completion) -> str:
    if reply.status != "ok":
        raise CallFailed(f"a call for retrieval failed: {reply.error or 'it overflows the window'}")
    return reply.text
