"""The Python API. It takes the keys of a sweep file."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from memspan.store import RunReader
from memspan.store.reading import COLUMNS
from memspan.sweep.plan import make_plan
from memspan.sweep.runner import execute_plans
from memspan.sweep.sources import load_sweeps

if TYPE_CHECKING:
    import pandas as pd

    from memspan.plots import Report


@dataclass(frozen=True)
class Result:
    """A run directory, with everything that was ever run in it."""

    folder: Path
    errors: tuple[str, ...] = ()  # why answers or verdicts of this call failed

    def rows(self, judge: str | None = None) -> list[dict[str, Any]]:
        with RunReader(self.folder, judge) as store:
            return list(store.rows())

    def to_dataframe(self, judge: str | None = None) -> "pd.DataFrame":
        import pandas as pd

        dtypes = {"score": "float64", "gold_loglik": "float64", "evidence_seen": "boolean"}
        return pd.DataFrame(self.rows(judge), columns=list(COLUMNS)).astype(dtypes)

    def report(self, judge: str | None = None, threshold: float | None = None, **options: Any) -> "Report":
        """`options` are those of `Report`. Its `write()` puts figures, tables and report.html in the directory."""
        from memspan.plots import Report

        return Report([self.folder], judge=judge, threshold=threshold, **options)

    def _repr_html_(self) -> str:
        """IPython display hook: the decision table and the main figure."""
        return self.report()._repr_html_()


def run(sweep: str | Path | None = None, /, *, progress: bool = True, **keys: Any) -> Result:
    """Runs a preset, sweep file or run directory, or just the given keys, as in `run(task="needle", ...)`.

    A task, strategy, model or judge is a spec or an instance.
    Calling it again resumes. Raises InputError, before any work, for invalid settings.
    """
    plans = list(map(make_plan, load_sweeps(sweep, keys)))
    outcome = execute_plans(plans, Console(stderr=True, quiet=not progress))
    return Result(outcome.directory, tuple(outcome.errors))


def load(directory: str | Path) -> Result:
    with RunReader(directory):
        return Result(Path(directory))
