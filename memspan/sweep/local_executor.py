"""Runs episodes in this process."""

from collections.abc import Iterable
from functools import partial

from memspan.episodes import Filler
from memspan.inference.dispatch import Dispatcher
from memspan.inference.journal import Journal
from memspan.inference.scheduler import BatchScheduler
from memspan.specs import Component
from memspan.sweep.driver import CheckpointOutline, EpisodeRun
from memspan.sweep.plan import Plan
from memspan.sweep.recorder import EpisodeSink, Recorder

DEFAULT_WORKERS = 16


class LocalExecutor:
    """Holds the weights of one arm at a time, and keeps those that the next arm uses too."""

    def __init__(self, plan: Plan, recorder: Recorder, tokens_used: float = 0.0) -> None:
        self._plan, self._recorder = plan, recorder
        self._loaded_components: list[Component] = []
        self._outlines: dict[tuple[int, int], list[CheckpointOutline]] = {}  # by `id` of selection, and episode index
        self.tokens_used = tokens_used

    def run_arms(self) -> float:
        """Return `tokens_used`."""
        try:
            for arm_index in self._plan.sort_arms_by_model():
                arm = self._plan.arms[arm_index]
                concurrency = self._plan.sweep.workers or arm.model.default_concurrency
                self.run_episodes(arm_index, range(len(arm.episodes)), concurrency)
        finally:
            self._unload_unused([])
        return self.tokens_used

    def run_episodes(self, arm_index: int, episode_indices: Iterable[int], concurrency: int) -> None:
        scheduler = BatchScheduler(concurrency, self._plan.sweep.token_budget)
        scheduler.tokens_used = self.tokens_used
        arm = self._plan.arms[arm_index]
        components, part_keys = arm.get_components(), tuple(part.key for part in arm.get_parts())
        self._unload_unused(components)
        for component in components:
            if isinstance(component, Filler):
                component.use_journal(Journal(self._recorder, scheduler))
        try:
            scheduler.run(
                partial(self._run_episode, arm_index, index, scheduler, part_keys) for index in episode_indices
            )
        finally:
            self.tokens_used = scheduler.tokens_used

    def _unload_unused(self, required_components: list[Component]) -> None:
        for component in self._loaded_components:
            if component not in required_components:
                component.unload()
        self._loaded_components = required_components

    def _run_episode(
        self, arm_index: int, episode_index: int, dispatcher: Dispatcher, part_keys: tuple[str, ...]
    ) -> None:
        arm, sweep = self._plan.arms[arm_index], self._plan.sweep
        episode, sink = arm.episodes[episode_index], EpisodeSink(self._recorder, arm_index, episode_index)
        journal = Journal(self._recorder, dispatcher, episode.tokens)

        def load_models() -> None:
            for component in (*arm.strategy.iter_nested(), arm.model):
                component.load()
            sink.report_progress(0)

        outline = None if arm.task.is_closed_loop else self._outlines.setdefault((id(arm.selection), episode_index), [])
        with arm.create_reader(journal, sweep.keep_prompts) as reader:
            episode_run = EpisodeRun(
                episode, arm.strategy, reader, sink, sweep.loglik, arm.has_prices, part_keys, outline
            )
            episode_run.run(load_models)
        self._recorder.finish_episode(arm_index, episode_index)
