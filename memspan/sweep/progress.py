"""Progress on standard error: bars on a terminal, and a line for each finished arm anywhere."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

from memspan.redaction import redact_secrets
from memspan.sweep.plan import Arm

_LOG_INTERVAL_SECONDS = 30


def print_line(console: Console, line: str) -> None:
    """Print user text literally: rich would otherwise interpret markup and emoji codes such as `:m:`."""
    console.print(Text(redact_secrets(line)), soft_wrap=True)


def _compute_throughput(bar: Task) -> float:
    """Averaged since the bar started, because batches advance it in bursts."""
    return bar.completed / max(bar.elapsed or 0, 1e-3)


def _format_throughput(bar: Task) -> str:
    if not bar.completed:
        return "working"
    throughput = _compute_throughput(bar)
    return f"{throughput:,.0f} tokens/s, {timedelta(seconds=round((bar.remaining or 0) / throughput))} left"


class _ThroughputColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_format_throughput(task))


class SweepProgress:
    """Counts history tokens for each arm: arms differ too much in speed for one estimate to cover them all."""

    def __init__(self, arms: Sequence[Arm], console: Console) -> None:
        self._arms, self._console = arms, console
        name_column = TextColumn("{task.description}", markup=False, table_column=Column(max_width=34, no_wrap=True))
        columns = name_column, BarColumn(10), TaskProgressColumn(), _ThroughputColumn()
        self._bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._bar_ids = [
            self._bars.add_task("", total=sum(episode.tokens for episode in arm.episodes), visible=False, start=False)
            for arm in arms
        ]
        self._pending_episodes = [set(range(len(arm.episodes))) for arm in arms]
        self._answer_counts = [0] * len(arms)
        self._stored_counts: list[dict[int, int]] = [{} for _ in arms]
        self._token_counts: dict[tuple[int, int], int] = {}
        self._finished_arm_count = 0
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def update_episode(self, arm_index: int, episode_index: int, token_count: int) -> None:
        arm, previous_count = self._arms[arm_index], self._token_counts.get((arm_index, episode_index), 0)
        increment = max(min(token_count, arm.episodes[episode_index].tokens) - previous_count, 0)
        self._token_counts[arm_index, episode_index] = previous_count + increment
        description = f"{self._format_arm_counter()} {arm.strategy.label} · {arm.model.short_name}"
        self._bars.start_task(self._bar_ids[arm_index])
        self._bars.update(self._bar_ids[arm_index], advance=increment, visible=True, description=description)
        if self._bars.disable and increment and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            bar = self._bars.tasks[arm_index]
            self._log_status(arm_index, f"{bar.percentage:.0f}%, {_format_throughput(bar)}")

    def set_stored_count(self, arm_index: int, episode_index: int, answer_count: int) -> None:
        # The first count stands: the episode of a lost worker is looked up again.
        self._stored_counts[arm_index].setdefault(episode_index, answer_count)

    def add_answers(self, arm_index: int, answer_count: int) -> None:
        self._answer_counts[arm_index] += answer_count

    def finish_episode(self, arm_index: int, episode_index: int) -> None:
        if episode_index not in self._pending_episodes[arm_index]:  # the episode of a lost worker can finish twice
            return
        self.update_episode(arm_index, episode_index, self._arms[arm_index].episodes[episode_index].tokens)
        self._pending_episodes[arm_index].remove(episode_index)
        if not self._pending_episodes[arm_index]:
            self._bars.update(self._bar_ids[arm_index], visible=False)
            bar, answer_count = self._bars.tasks[arm_index], self._answer_counts[arm_index]
            status = (
                f"{answer_count:,} answers in {bar.elapsed:.1f} s, {_compute_throughput(bar):,.0f} history tokens/s"
            )
            if stored_count := sum(self._stored_counts[arm_index].values()):
                status += f"; {stored_count:,} were stored already"
            self._log_status(arm_index, status if answer_count else "already done")
            self._finished_arm_count += 1

    def _format_arm_counter(self) -> str:
        return f"[{self._finished_arm_count + 1}/{len(self._arms)}]"

    def _log_status(self, arm_index: int, status: str) -> None:
        line = f"{self._format_arm_counter()} {self._arms[arm_index].name}: {status}"
        print_line(self._console, line)
        self._last_log_time = time.monotonic()
