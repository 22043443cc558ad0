"""Reads BABILong's rows, which have `input`, `question` and `target`, from JSON or Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from memspan.benchmark.datasets.dataset import DOCUMENT_ROLE
from memspan.benchmark.fields import LenientModel, Text, normalise_unicode
from memspan.benchmark.records import iter_json_records, validate_record
from memspan.benchmark.spool import Spool
from memspan.errors import InputError, summarise_exception

_NonBlankText = Annotated[Text, Field(pattern=r"\S")]


class _RowRecord(LenientModel):
    input: _NonBlankText
    question: _NonBlankText
    target: _NonBlankText


class Row(NamedTuple):
    location: str
    spool_index: int  # of `input`, which can have 10M tokens
    question: str
    target: str


def read_rows(path: Path, spool: Spool) -> Iterator[Row]:
    records = _iter_parquet_records(path) if path.suffix.lower() == ".parquet" else iter_json_records(path)
    for location, raw_record in records:
        record = validate_record(_RowRecord, normalise_unicode(raw_record), location)
        spool_index = spool.add_turns([(DOCUMENT_ROLE, record.input)])
        yield Row(location, spool_index, record.question.strip(), record.target.strip())


def _iter_parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(f"{path} is a Parquet file; to read it, run: pip install pyarrow") from error
    try:
        with parquet.ParquetFile(path) as file:
            if not file.metadata.num_rows:
                raise InputError(f"{path} contains no records")
            for record_number, batch in enumerate(file.iter_batches(batch_size=1), 1):
                yield f"{path}, record {record_number}", batch.to_pylist()[0]
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {summarise_exception(error)}") from error
