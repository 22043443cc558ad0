"""The journal's keys and record schemas. Both are part of the store format."""

import hashlib
import json

from memspan.backbones.base import Completion, ContextUsage, Prompt, TextScore
from memspan.records import RecordSchema

COMPLETION_SCHEMA = RecordSchema(
    Completion,
    version=2,
    attributes={
        "text": "text",
        "status": "status",
        "error": "error",
        "prompt_tokens": "prompt_tokens",
        "output_tokens": "output_tokens",
        "cached_tokens": "cached_tokens",
        "reasoning_tokens": "reasoning_tokens",
        "work_tokens": "work_tokens",
        "seconds": "seconds",
        # Since version 2:
        "raw_reply": "raw_reply",
        "finish_reason": "finish_reason",
        "device": "device",
        "dtype": "dtype",
        "kernel": "kernel",
        "sampling": "sampling",
    },
)
USAGE_SCHEMA = RecordSchema(
    ContextUsage,
    version=2,
    attributes={
        "text_bytes": "text_bytes",
        "state_bytes": "state_bytes",
        "tokens": "tokens",
        "seconds": "seconds",
        # Since version 2:
        "intact_texts": "intact_texts",
    },
)
TEXT_SCORE_SCHEMA = RecordSchema(
    TextScore,
    version=1,
    attributes={
        "loglik": "log_likelihood",
        "span_loglik": "span_log_likelihood",
        "tokens": "token_count",
        "prompt_tokens": "prompt_tokens",
        "seconds": "seconds",
        "device": "device",
        "dtype": "dtype",
        "kernel": "kernel",
    },
)
HASH_LENGTH = 64


def extend_hash(prefix_hash: str, text: str) -> str:
    return hashlib.sha256((prefix_hash + text).encode(errors="surrogatepass")).hexdigest()


def compute_call_key(prefix_hash: str, prompt: Prompt, scored_reply: str | None = None) -> str:
    settings = json.dumps([prompt.cue, prompt.max_tokens, prompt.stop, prompt.temperature, prompt.seed, scored_reply])
    return extend_hash(prefix_hash + settings, prompt.text)


def compute_usage_key(prefix_hash: str) -> str:
    return extend_hash(prefix_hash, "\0")
