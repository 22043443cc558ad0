"""The driver process's side of a run: it passes what episodes report to the store and the progress bars."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memspan.inference.journal import Journal
from memspan.store import ArmIds, Row
from memspan.store.writing import RunWriter, SavedMemory
from memspan.sweep.judging import judge_answers
from memspan.sweep.plan import Plan, make_part
from memspan.sweep.progress import SweepProgress


class Recorder:
    """Arms and episodes are identified by index, so that another process can call this too."""

    def __init__(self, plan: Plan, store: RunWriter, progress: SweepProgress) -> None:
        self._plan, self._store, self._progress = plan, store, progress
        self.errors: list[str] = []
        self.notes: list[str] = []
        self.judge_id, _ = store.register_part(make_part(plan.judge))
        self._arm_ids = []
        for arm in plan.arms:
            registrations = [(part, *store.register_part(part)) for part in arm.get_parts()]
            task_id, strategy_id, model_id = (part_id for _, part_id, _ in registrations)
            self._arm_ids.append(ArmIds(task_id, strategy_id, model_id, arm.memory_budget or 0))
            store.add_warnings(self._arm_ids[-1], arm.warnings)
            self.notes += [
                f"{store.directory} holds {part.label} with other settings, code or data; this one is '{label}'"
                for part, _, label in registrations
                if label.startswith(f"{part.label} #")
            ]

    def get_answered(self, arm_index: int, episode_index: int) -> set[tuple[int, str]]:
        sweep, arm = self._plan.sweep, self._plan.arms[arm_index]
        is_requested = {"prompt": sweep.keep_prompts, "gold_loglik": sweep.loglik and arm.model.can_score}
        is_requested["cost_usd"] = arm.has_prices
        required_columns = [column for column in is_requested if is_requested[column]]
        answered_keys = self._store.get_answered(*self._get_episode_key(arm_index, episode_index), required_columns)
        self._progress.set_stored_count(arm_index, episode_index, len(answered_keys))
        return answered_keys

    def add_rows(self, arm_index: int, rows: Sequence[Row]) -> None:
        judge, verdicts = self._plan.judge, {}
        if judge.is_judged_on_commit and self._plan.arms[arm_index].model.can_read:
            ok_rows = {index: row for index, row in enumerate(rows) if row.status == "ok"}
            ok_verdicts = judge_answers(list(ok_rows.values()), lambda cases: judge.judge(cases, Journal()))
            verdicts = dict(zip(ok_rows, ok_verdicts, strict=True))
        self._store.add_rows(self._arm_ids[arm_index], rows, self.judge_id, verdicts)
        self._progress.add_answers(arm_index, len(rows))
        self.errors += [row.error or "unknown error" for row in rows if row.status == "error"]

    def load_memory(self, arm_index: int, episode_index: int) -> SavedMemory | None:
        return self._store.load_memory(*self._get_episode_key(arm_index, episode_index))

    def save_memory(self, arm_index: int, episode_index: int, saved_memory: SavedMemory | None) -> None:
        self._store.save_memory(*self._get_episode_key(arm_index, episode_index), saved_memory)

    def report_progress(self, arm_index: int, episode_index: int, token_count: int) -> None:
        self._progress.update_episode(arm_index, episode_index, token_count)

    def finish_episode(self, arm_index: int, episode_index: int) -> None:
        self._progress.finish_episode(arm_index, episode_index)

    def get_namespace(self, model_key: str, format1_key: str | None) -> str:
        return self._store.get_namespace(model_key, format1_key)

    def get_replies(self, keys: Sequence[str]) -> dict[str, str]:
        return self._store.get_replies(keys)

    def add_replies(self, replies: Mapping[str, str]) -> None:
        self._store.add_replies(replies)

    def _get_episode_key(self, arm_index: int, episode_index: int) -> tuple[ArmIds, str]:
        return self._arm_ids[arm_index], self._plan.arms[arm_index].episodes[episode_index].id


@dataclass(frozen=True)
class EpisodeSink:
    """A recorder, bound to one episode."""

    recorder: Recorder
    arm_index: int
    episode_index: int

    def get_answered(self) -> set[tuple[int, str]]:
        return self.recorder.get_answered(self.arm_index, self.episode_index)

    def add_rows(self, rows: Sequence[Row]) -> None:
        self.recorder.add_rows(self.arm_index, rows)

    def load_memory(self) -> SavedMemory | None:
        return self.recorder.load_memory(self.arm_index, self.episode_index)

    def save_memory(self, saved_memory: SavedMemory | None) -> None:
        self.recorder.save_memory(self.arm_index, self.episode_index, saved_memory)

    def report_progress(self, token_count: int) -> None:
        self.recorder.report_progress(self.arm_index, self.episode_index, token_count)
