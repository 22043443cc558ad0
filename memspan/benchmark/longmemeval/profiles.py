"""The two retrieval evaluation profiles: LongMemEval's official one, and the standard one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memspan.benchmark.longmemeval.corpus import Entry, SessionRef
from memspan.events import Turn
from memspan.judges.rules import compute_ndcg, get_log_discount

DEPTHS = (1, 3, 5, 10, 30, 50)
Metrics = dict[str, float]


class RankedItem(NamedTuple):
    """A ranked item, identified by its ids in the data set."""

    id: str
    session_id: str
    is_gold: bool


class Profile(ABC):
    @abstractmethod
    def get_sessions(self, entry: Entry) -> list[SessionRef]: ...

    @abstractmethod
    def get_indexed_turns(self, turns: tuple[Turn, ...], by_session: bool) -> tuple[Turn, ...]: ...

    @abstractmethod
    def identify_item(
        self, session_ref: SessionRef, turns: tuple[Turn, ...], indexed_turn_index: int | None
    ) -> RankedItem:
        """`indexed_turn_index` is an index into `get_indexed_turns()`, or None for a whole session."""

    @abstractmethod
    def is_scorable(self, entry: Entry, ranking: Sequence[RankedItem]) -> bool:
        """Return whether the question is included in the means."""

    @abstractmethod
    def compute_metrics(self, entry: Entry, ranking: Sequence[RankedItem], by_session: bool) -> dict[str, Metrics]:
        """Return the metrics by level: "session" and "turn"."""

    @abstractmethod
    def get_reported_level(self, by_session: bool) -> str:
        """Return the level that is reported: "session" or "turn"."""


class Official(Profile):
    def get_sessions(self, entry: Entry) -> list[SessionRef]:
        return list(entry.haystack)

    def get_indexed_turns(self, turns: tuple[Turn, ...], by_session: bool) -> tuple[Turn, ...]:
        user_turns = tuple([turn for turn in turns if turn.role == "user"])
        return (Turn("user", " ".join([turn.text for turn in user_turns])),) if by_session else user_turns

    def identify_item(
        self, session_ref: SessionRef, turns: tuple[Turn, ...], indexed_turn_index: int | None
    ) -> RankedItem:
        user_turn_indices = [index for index, turn in enumerate(turns) if turn.role == "user"]
        is_gold = any(
            index in session_ref.answer_turn_indices
            for index in (user_turn_indices if indexed_turn_index is None else [user_turn_indices[indexed_turn_index]])
        )
        session_id = (
            session_ref.id.replace("answer", "noans") if session_ref.is_evidence and not is_gold else session_ref.id
        )
        return RankedItem(
            session_id if indexed_turn_index is None else f"{session_id}_{user_turn_indices[indexed_turn_index] + 1}",
            session_id,
            is_gold,
        )

    def is_scorable(self, entry: Entry, ranking: Sequence[RankedItem]) -> bool:
        return not entry.unanswerable and any(item.is_gold for item in ranking)

    def compute_metrics(self, entry: Entry, ranking: Sequence[RankedItem], by_session: bool) -> dict[str, Metrics]:
        def get_official_discount(rank: int) -> float:
            return 1 / math.log2(max(rank, 2))

        item_metrics = _compute_ranking_metrics(
            [item.id for item in ranking], {item.id for item in ranking if item.is_gold}, get_official_discount
        )
        if by_session:
            return {"session": item_metrics, "turn": {}}
        session_ids = [item.session_id for item in ranking]
        # The depth is extended until it covers k distinct sessions; duplicates are scored too.
        first_indices = sorted(
            {session_id: index for index, session_id in reversed(list(enumerate(session_ids)))}.values()
        )
        extended_depths = {k: first_indices[k - 1] + 1 if k <= len(first_indices) else len(session_ids) for k in DEPTHS}
        gold_ids = {item.session_id for item in ranking if item.is_gold}
        return {
            "session": _compute_ranking_metrics(session_ids, gold_ids, get_official_discount, extended_depths),
            "turn": item_metrics,
        }

    def get_reported_level(self, by_session: bool) -> str:
        return "session" if by_session else "turn"


class Standard(Profile):
    def get_sessions(self, entry: Entry) -> list[SessionRef]:
        return entry.get_sorted_sessions()

    def get_indexed_turns(self, turns: tuple[Turn, ...], by_session: bool) -> tuple[Turn, ...]:
        return turns

    def identify_item(
        self, session_ref: SessionRef, turns: tuple[Turn, ...], indexed_turn_index: int | None
    ) -> RankedItem:
        if indexed_turn_index is None:
            return RankedItem(session_ref.id, session_ref.id, session_ref.is_evidence)
        return RankedItem(
            f"{session_ref.id}_{indexed_turn_index + 1}",
            session_ref.id,
            indexed_turn_index in session_ref.answer_turn_indices,
        )

    def is_scorable(self, entry: Entry, ranking: Sequence[RankedItem]) -> bool:
        return not entry.unanswerable and bool(entry.evidence_ids)

    def compute_metrics(self, entry: Entry, ranking: Sequence[RankedItem], by_session: bool) -> dict[str, Metrics]:
        session_ids = list(dict.fromkeys(item.session_id for item in ranking))
        turn_ids = list(dict.fromkeys(item.id for item in ranking))
        return {
            "session": _compute_ranking_metrics(session_ids, set(entry.evidence_ids), get_log_discount),
            "turn": {}
            if by_session
            else _compute_ranking_metrics(turn_ids, {item.id for item in ranking if item.is_gold}, get_log_discount),
        }

    def get_reported_level(self, by_session: bool) -> str:
        return "session"


def _compute_ranking_metrics(
    ranked_ids: list[str], gold_ids: set[str], discount: Callable[[int], float], depths: dict[int, int] | None = None
) -> Metrics:
    gains = [float(item_id in gold_ids) for item_id in ranked_ids]
    ideal_gains, metrics = [1.0] * max(int(sum(gains)), len(gold_ids)), {}
    for k in DEPTHS:
        depth = depths[k] if depths else k
        recalled_ids = gold_ids & set(ranked_ids[:depth])
        metrics[f"recall_any@{k}"] = float(bool(recalled_ids))
        metrics[f"recall_all@{k}"] = float(recalled_ids == gold_ids)
        metrics[f"ndcg_any@{k}"] = compute_ndcg(gains, ideal_gains, depth, discount)
    return metrics


PROFILES: dict[str, Profile] = {"official": Official(), "standard": Standard()}
