"""The run store: one SQLite file per run directory."""

from memspan.store.reading import RunReader
from memspan.store.schema import ArmIds, Part, Row, RunWarning, Verdict

__all__ = ["ArmIds", "Part", "Row", "RunReader", "RunWarning", "Verdict"]
