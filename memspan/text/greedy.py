"""Longest-match tokenizers over bytes: RWKV's World vocabulary, raw bytes, and the twins' vocabulary."""

import ast
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from ahocorasick_rs import BytesAhoCorasick, MatchKind


class GreedyTokenizer:
    """`vocabulary` maps token ids to bytes. It must contain all 256 single bytes, so that any text is encodable."""

    def __init__(self, vocabulary: Mapping[int, bytes]) -> None:
        self._vocabulary = dict(vocabulary)
        self._token_ids = list(vocabulary)
        self._matcher = BytesAhoCorasick(list(vocabulary.values()), matchkind=MatchKind.LeftmostLongest)

    def find_spans(self, text: str) -> list[tuple[int, int, int]]:
        """Return the vocabulary index, start byte offset and end byte offset of each token."""
        return self._matcher.find_matches_as_indexes(text.encode(errors="replace"))

    def encode(self, text: str) -> list[int]:
        token_ids = self._token_ids
        return [token_ids[span[0]] for span in self.find_spans(text)]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode as UTF-8. An incomplete character becomes U+FFFD, and the remaining text is unaffected."""
        return b"".join([self._vocabulary.get(token_id, b"") for token_id in token_ids]).decode(errors="replace")


@cache
def load_world_tokenizer() -> GreedyTokenizer:
    # Only the vocabulary file is used: the package's trie is slow to build and to traverse.
    vocabulary_text = (files("rwkv") / "rwkv_vocab_v20230424.txt").read_text(encoding="utf-8")
    rows = [line.partition(" ") for line in vocabulary_text.split("\n") if line]
    tokens = ast.literal_eval("[" + ",".join(remainder.rpartition(" ")[0] for _, _, remainder in rows) + "]")
    return GreedyTokenizer(
        {
            int(row[0]): token.encode() if isinstance(token, str) else token
            for row, token in zip(rows, tokens, strict=True)
        }
    )


@cache
def load_byte_tokenizer() -> GreedyTokenizer:
    return GreedyTokenizer({byte: bytes([byte]) for byte in range(256)})
