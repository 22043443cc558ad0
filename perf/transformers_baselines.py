"""Baselines on plain transformers. Each takes memspan's rows, and returns seconds and responses."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import torch
from transformers import DynamicCache

from perf.timing import TimedResult, time_call

Rows = Sequence[dict[str, Any]]


def group_by_length(rows: Rows) -> list[list[dict[str, Any]]]:
    return [list(group) for _, group in groupby(rows, itemgetter("length"))]


class TransformersBaselines:
    """With `sample_size`, only that many questions are timed at each length, and the rest cost as much as the last."""

    def __init__(
        self,
        model: Any,
        encode_prompt: Callable[[str], list[int]],
        decode_reply: Callable[[list[int]], str],
        is_stop_token: Callable[[list[int]], bool],
        max_new_tokens: int,
    ) -> None:
        self._model, self._max_new_tokens = model, max_new_tokens
        self._encode, self._decode, self._is_stop = encode_prompt, decode_reply, is_stop_token

    def run_generate(self, rows: Rows, sample_size: int | None = None) -> TimedResult:
        def has_stopped(token_ids: torch.Tensor, *_: Any) -> torch.Tensor:
            return torch.tensor([self._is_stop(token_ids[0, -1:].tolist())], device=token_ids.device)

        def generate_answer(tokens: list[int]) -> str:
            return self.generate_batch([tokens], self._max_new_tokens, stopping_criteria=[has_stopped])[0]

        return self._time_questions(rows, generate_answer, sample_size)

    def generate_batch(self, token_lists: list[list[int]], max_new_tokens: int, **options: Any) -> list[str]:
        max_length, device = max(map(len, token_lists)), self._model.device
        input_ids = torch.tensor([[0] * (max_length - len(tokens)) + tokens for tokens in token_lists], device=device)
        mask = torch.tensor(
            [[0] * (max_length - len(tokens)) + [1] * len(tokens) for tokens in token_lists], device=device
        )
        output = self._model.generate(
            input_ids, attention_mask=mask, max_new_tokens=max_new_tokens, do_sample=False, **options
        )
        return [self._decode(reply) for reply in output[:, max_length:].tolist()]

    @torch.inference_mode()
    def run_kv_reuse(self, rows: Rows, sample_size: int | None = None, chunk: int = 512) -> TimedResult:
        """One cache for the whole sweep, cropped to its common prefix with the next prompt. No `generate` overhead."""
        cache, cached_tokens = DynamicCache(), list[int]()

        def feed_tokens(tokens: list[int]) -> int:
            for start in range(0, len(tokens), chunk):
                input_ids = torch.tensor([tokens[start : start + chunk]], device=self._model.device)
                logits = self._model(input_ids, cache=cache, logits_to_keep=1).logits
            cached_tokens.extend(tokens)
            return int(logits[0, -1].argmax())

        def generate_answer(tokens: list[int]) -> str:
            prefix_length = len(commonprefix([cached_tokens, tokens[:-1]]))
            cache.crop(prefix_length - len(cached_tokens))
            del cached_tokens[prefix_length:]
            reply = [feed_tokens(tokens[prefix_length:])]
            while len(reply) < self._max_new_tokens and not self._is_stop(reply[-1:]):
                reply.append(feed_tokens(reply[-1:]))
            return self._decode(reply)

        return self._time_questions(rows, generate_answer, sample_size)

    def _time_questions(
        self, rows: Rows, generate_answer: Callable[[list[int]], str], sample_size: int | None
    ) -> TimedResult:
        total_seconds, responses = 0.0, []
        for group in group_by_length(rows):
            for row in group[:sample_size]:
                seconds, response = time_call(lambda row=row: generate_answer(self._encode(row["prompt"])))
                total_seconds += seconds
                responses.append(response)
            untimed_count = len(group) - len(group[:sample_size])
            total_seconds += seconds * untimed_count
            responses += [None] * untimed_count
        return total_seconds, responses
