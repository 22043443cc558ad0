"""Stores the text that prompts share, such as a history, once.

A prompt is split after lines that are chosen by their content, so equal text gives equal chunks at any offset.
`answers.chunk_ids` lists the chunks in order, and `answers.prompt` holds the text after the last one.
"""

import hashlib
import json
import sqlite3
import zlib

_MEAN_CHUNK_BYTES = 4096

# An SQL expression for the whole prompt of the row `a` of `answers`.
WHOLE_PROMPT = """coalesce((SELECT group_concat(text, '') FROM (
    SELECT c.text FROM json_each(a.chunk_ids) j CROSS JOIN prompt_chunks c ON c.id = j.value ORDER BY j.key
)), '') || a.prompt"""


class PromptWriter:
    """Valid for one transaction, since it caches the ids of the chunks that it has inserted."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._ids_by_chunk: dict[bytes, int] = {}

    def store_chunks(self, prompt: str) -> tuple[str, str]:
        """Return the values of the columns `chunk_ids` and `prompt`."""
        lines, chunk_ids, start_index = prompt.encode().splitlines(keepends=True), [], 0
        for end_index, line in enumerate(lines, 1):
            if zlib.crc32(line) % _MEAN_CHUNK_BYTES < len(line):
                chunk_ids.append(self._store_chunk(b"".join(lines[start_index:end_index])))
                start_index = end_index
        return json.dumps(chunk_ids, separators=(",", ":")), b"".join(lines[start_index:]).decode()

    def _store_chunk(self, chunk: bytes) -> int:
        if chunk not in self._ids_by_chunk:
            digest = hashlib.sha256(chunk).digest()
            self._database.execute(
                "INSERT OR IGNORE INTO prompt_chunks (digest, text) VALUES (?, ?)", (digest, chunk.decode())
            )
            query = "SELECT id FROM prompt_chunks WHERE digest = ?"
            (self._ids_by_chunk[chunk],) = self._database.execute(query, (digest,)).fetchone()
        return self._ids_by_chunk[chunk]
