"""Loads a HELMET file, detecting each row's format from its fields."""

import hashlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memspan.benchmark.datasets.dataset import Dataset, DatasetHistory, QuestionEntry
from memspan.benchmark.fields import normalise_unicode
from memspan.benchmark.helmet.citation_rows import AsqaRow, QampariRow
from memspan.benchmark.helmet.document_rows import InfiniteBenchRow, LawsuitRow, NarrativeRow
from memspan.benchmark.helmet.passage_rows import RagRow, RerankingRow
from memspan.benchmark.helmet.recall_rows import KeyValueRow, RulerRow
from memspan.benchmark.records import iter_json_records, validate_record
from memspan.errors import InputError
from memspan.files import cache_by_file_version

type _DocumentRow = NarrativeRow | InfiniteBenchRow | LawsuitRow

_INFINITEBENCH_FIELDS = {"id", "context", "input", "answer", "options", "keypoints"}


class HelmetDataset(Dataset):
    """Each row is a history, whose id is the row's number in the file. Rows on one document share the first's."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.key_value_demos: dict[str, list[tuple[str, str]]] = {}  # (key, value) pairs by history id
        self.title_lengths: dict[str, array[int]] = {}  # of a citation row's passages, by history id
        self.row_ids: dict[str, str | None] = {}  # the file's own ids, by question id
        self._histories_by_digest: dict[bytes, DatasetHistory] = {}
        row_number = 0
        for row_number, (location, raw_row) in enumerate(_iter_rows(path), 1):
            row, row_key = _parse_row(raw_row, location), str(row_number)
            if isinstance(row, NarrativeRow | InfiniteBenchRow | LawsuitRow):
                self._add_document_row(row, row_key)
                continue
            row.add_to_dataset(self, row_key)
            if isinstance(row, KeyValueRow):
                self.key_value_demos[row_key] = [pair for pair in row.demos or () if pair[0] != row.question]
            elif isinstance(row, AsqaRow | QampariRow):
                self.title_lengths[row_key] = array("I", [len(passage.title or "") for passage in row.docs])
        if not self.histories:
            raise InputError(f"{path}: no record has a summary/short")
        if omitted_count := row_number - len(self.list_questions()):
            self.notes.append(f"{omitted_count} of {row_number} cases have no summary/short, and are omitted")

    def _add_document_row(self, row: _DocumentRow, question_id: str) -> None:
        if (document_question := row.build_question()) is None:
            return
        document, question, gold = document_question
        document = document.strip()
        digest = hashlib.sha256(document.encode(errors="surrogatepass")).digest()
        if digest not in self._histories_by_digest:
            self._histories_by_digest[digest] = self.add_history(question_id)
            self._histories_by_digest[digest].add_document(document)
        history = self._histories_by_digest[digest]
        history.questions.append(QuestionEntry(question_id, question, gold, len(history)))
        self.row_ids[question_id] = None if isinstance(row, NarrativeRow) else row.id


def _iter_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (location, row) pairs, unwrapping records of the form {"data": [rows]}."""
    for location, record in iter_json_records(path):
        if (
            isinstance(record, dict)
            and not record.keys() & {"ctxs", "context"}
            and isinstance(record.get("data"), list)
        ):
            if not record["data"]:
                raise InputError(f"{location}: data contains no records")
            yield from ((f"{location}, data[{index}]", row) for index, row in enumerate(record["data"]))
        else:
            yield location, record


def _parse_row(
    raw_row: Any, location: str
) -> RagRow | RerankingRow | KeyValueRow | RulerRow | AsqaRow | QampariRow | _DocumentRow:
    fields = (
        {name for name, value in raw_row.items() if value is not None} if isinstance(raw_row, dict) else {"context"}
    )
    if "ctxs" in fields:
        if fields & {"qid", "query"} and not fields & {"answers", "answer"}:
            return validate_record(RerankingRow, raw_row, location)
        return validate_record(RagRow, raw_row, location)
    if "context" in fields:
        if fields & {"num_kvs", "demos"}:
            return validate_record(KeyValueRow, raw_row, location)
        if "input" in fields and ("options" in fields or fields <= _INFINITEBENCH_FIELDS):
            return validate_record(InfiniteBenchRow, normalise_unicode(raw_row), location)
        return validate_record(RulerRow, raw_row, location)
    if "docs" in fields:
        if "qa_pairs" in fields:
            return validate_record(AsqaRow, normalise_unicode(raw_row), location)
        if "answers" in fields:
            return validate_record(QampariRow, normalise_unicode(raw_row), location)
        raise InputError(f"{location}: it has docs, but neither qa_pairs (ASQA) nor answers (QAMPARI)")
    if "document" in fields:
        return validate_record(NarrativeRow, normalise_unicode(raw_row), location)
    if "sources" in fields:
        return validate_record(LawsuitRow, normalise_unicode(raw_row), location)
    hint = "; for a file from RULER's generator, use ruler:PATH" if "input" in fields else ""
    raise InputError(
        f"{location}: it has neither ctxs (RAG, re-ranking) nor context (JSON key-value, RULER, InfiniteBench), "
        f"docs (ASQA, QAMPARI), document (NarrativeQA) or sources (Multi-LexSum){hint}"
    )


load_helmet_dataset = cache_by_file_version(HelmetDataset)
