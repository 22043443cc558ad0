import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Annotated, Any, ClassVar
from urllib.parse import urlsplit

from pydantic import Field

from memspan.backbones.base import Backbone, Completion, Price, Prompt
from memspan.backbones.chat_format import append_cue_instruction, make_token_escaper
from memspan.backbones.openai.endpoint import Endpoint, resolve_endpoint
from memspan.backbones.openai.truncation import TruncationTest
from memspan.errors import CallFailed, InputError
from memspan.specs import REQUIRED, Size, option
from memspan.text.reference_tokenizer import ReferenceTokenizer, WorldTokenizer

if TYPE_CHECKING:
    from memspan.backbones.openai.chat import ChatClient
    from memspan.backbones.openai.connection import Connection
    from memspan.backbones.openai.server import ServerInfo
    from memspan.backbones.transformers.footprint import CacheSizeModel

_TEMPLATE_TOKENS = 96  # allowance for the server's chat template, which the API does not expose
_CUE_OVERHEAD_TOKENS = 24  # the API cannot prefill a reply, so the model restates the cue first
_STEP_BY_STEP_TOKENS = 1024  # nor can it prevent the model from explaining a short answer before giving it
_RESERVED_PROMPT_TOKENS = 512  # such an explanation gets at most a third of the rest of the window
_DEFAULT_REASONING_TOKENS = 4096
_REASONING_MODEL_PATTERN = re.compile(r"(?:^|/)(?:o\d|gpt-[5-9])")
_escape_control_tokens = make_token_escaper(
    r"<[|\uff5c][^\s<>]{1,40}>|<[^\s<>]{1,40}[|\uff5c]>"  # <|im_end|>, <|turn>, <turn|>
    r"|</?(?:s|think|bos|eos|pad|unk|mask|sop|eop|unused\d+|[A-Za-z]{1,20}[_:]\w{1,30})>"  # <end_of_turn>, <seed:eos>
    r"|\[/?(?:INST|ARGS|THINK|IMG|AUDIO|PREFIX|MIDDLE|SUFFIX|[gs]?MASK|[A-Z]{2,20}_[A-Z_]{2,20})\]"  # [TOOL_CALLS]
    r"|<</?SYS>>|\]~!?b[\[\]]|\[e~\["
)


class OpenAICompatible(Backbone):
    """A chat-completions server: OpenAI, vLLM, llama.cpp or Ollama."""

    target: str = option(REQUIRED, "the model's name on the server")
    base_url: str | None = option(None, "by default OPENAI_BASE_URL, or OpenAI's", identity=False)
    api_key_env: str | None = option(None, "the environment variable that holds the key", identity=False)
    window: Size | None = option(None, "the token limit; by default what the server reports")
    tokenizer: ReferenceTokenizer | None = option(None, "counts tokens exactly, as in hf:NAME", names="tokenizer")
    config: str | None = option(None, "the model's repository or directory, whose config gives working_bytes")
    thinking: Size | None = option(None, "extra tokens for a model that reasons first")
    reasoning_effort: str | None = option(None, "passed to the server")
    listed: bool = option(True, "reject a name that the server does not list", identity=False)
    timeout: Annotated[float, Field(gt=0)] = option(300.0, "seconds to wait for a whole reply", identity=False)
    retries: Annotated[int, Field(ge=0, le=20)] = option(3, "retries after a transient error", identity=False)
    price_in: Price | None = option(None, "per million prompt tokens", identity=False)
    price_out: Price | None = option(None, "per million output tokens", identity=False)

    is_remote: ClassVar[bool] = True

    @cached_property
    def _endpoint(self) -> Endpoint:
        return resolve_endpoint(self.base_url, self.api_key_env, self.target)

    @cached_property
    def _connection(self) -> "Connection":
        from memspan.backbones.openai.connection import Connection

        return Connection(self._endpoint, self.timeout, self.retries)

    @cached_property
    def _server_info(self) -> "ServerInfo":
        from memspan.backbones.openai.server import inspect_server

        return inspect_server(self._connection, self.target, require_listed=self.listed)

    @cached_property
    def _chat_client(self) -> "ChatClient":
        from memspan.backbones.openai.chat import ChatClient

        extra_reasoning_tokens = 0 if self.thinking else _DEFAULT_REASONING_TOKENS
        return ChatClient(
            self._connection, self._server_info, self.target, self.reasoning_effort, extra_reasoning_tokens
        )

    @cached_property
    def _truncation_test(self) -> TruncationTest:
        return TruncationTest(self._send_test_prompt)

    @cached_property
    def _overhead_token_counts(self) -> SimpleQueue[int]:
        return SimpleQueue()

    @cached_property
    def _cache_size_model(self) -> "CacheSizeModel | None":
        """The server's cache is assumed to have 16 bits for each number."""
        if self.config is None:
            return None
        import torch

        from memspan.backbones.transformers.footprint import trace_cache_size
        from memspan.backbones.transformers.pretrained import Pretrained

        config = Pretrained(target=self.config.removeprefix("hf:")).config
        if not (size_model := trace_cache_size(config, torch.bfloat16, trust_remote_code=False)):
            raise InputError(f"{self.label}: the size of the cache cannot be derived from config={self.config}")
        return size_model

    def predict_state_bytes(self, token_count: int) -> int | None:
        return self._cache_size_model.predict_bytes(token_count) if self._cache_size_model else None

    def prepare(self) -> None:
        # `cached_property` has no lock, so the objects that threads share are created before any thread starts.
        _ = self._chat_client, self._truncation_test, self._overhead_token_counts, self._cache_size_model

    def fingerprint(self) -> dict[str, Any]:
        """A local server that identifies its weights is the same model on any port."""
        weights, url = self._server_info.weights_identity, self._endpoint.public_url
        if weights and self._endpoint.is_loopback:
            url = f"loopback{urlsplit(url).path}"
        return {"url": url, "weights": weights, "window": self.max_window}

    def get_format1_fingerprint(self) -> dict[str, Any]:
        return {"url": self._endpoint.url, "weights": self._server_info.weights, "window": self.max_window}

    def render_templates(self) -> dict[str, str]:
        return {
            "prompt": self.render(Prompt("{text}")),
            "prompt_with_cue": self.render(Prompt("{text}", cue="{cue}")),
        }

    @property
    def max_window(self) -> int | None:
        return min(filter(None, (self.window, self._server_info.window)), default=None)

    @property
    def prices(self) -> tuple[float, float] | None:
        return None if self.price_in is None and self.price_out is None else (self.price_in or 0, self.price_out or 0)

    def count(self, text: str) -> int:
        exact_tokens = self._count_exact_tokens(_escape_control_tokens(text))
        return super().count(text) if exact_tokens is None else exact_tokens

    def render(self, prompt: Prompt) -> str:
        return _escape_control_tokens(append_cue_instruction(prompt))

    def count_required_tokens(self, prompt: Prompt) -> int:
        return self.count(self.render(prompt)) + _TEMPLATE_TOKENS + self.get_reply_budget(prompt)

    def get_reply_budget(self, prompt: Prompt) -> int:
        """The result does not depend on `prompt.text`, so every arm has the same limit."""
        reply_tokens = prompt.max_tokens
        if (prompt.cue or prompt.stop) and reply_tokens < _STEP_BY_STEP_TOKENS:
            available_tokens = ((self.max_window or math.inf) - _RESERVED_PROMPT_TOKENS) / 3
            reply_tokens += _CUE_OVERHEAD_TOKENS + WorldTokenizer().count(prompt.cue)
            reply_tokens = max(reply_tokens, int(min(_STEP_BY_STEP_TOKENS, available_tokens)))
        return reply_tokens + (self.thinking or 0)

    def predict_reasoning_tokens(self) -> int:
        """Returns the tokens added to each reply limit if the model is expected to reject `max_tokens`."""
        is_reasoning_model = self.reasoning_effort or _REASONING_MODEL_PATTERN.search(self.target)
        return _DEFAULT_REASONING_TOKENS if is_reasoning_model and not self.thinking else 0

    @property
    def may_truncate(self) -> bool:
        """OpenAI rejects a prompt that is too long."""
        return not self._endpoint.is_openai

    def collect_overhead_tokens(self) -> int:
        """Returns the tokens that truncation tests have used since the last call."""
        total_tokens = 0
        with suppress(Empty):
            while True:
                total_tokens += self._overhead_token_counts.get_nowait()
        return total_tokens

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        completions = []
        for prompt in prompts:
            try:
                completions.append(self._complete_prompt(prompt))
            except CallFailed as error:
                completions.append(Completion(status="error", error=str(error)))
        return completions

    def _complete_prompt(self, prompt: Prompt) -> Completion:
        text, reply_budget = self.render(prompt), self.get_reply_budget(prompt)
        exact_tokens = self._count_exact_tokens(text)

        def overflows_window(token_count: float) -> bool:
            return self.max_window is not None and token_count + reply_budget > self.max_window

        if (
            self.exceeds_window(self.count_required_tokens(prompt))
            if exact_tokens is None
            else overflows_window(exact_tokens)
        ):
            return Completion(status="overflow")
        completion = self._chat_client.request_completion(replace(prompt, text=text, max_tokens=reply_budget))
        if completion.sampling is None:  # no response arrived
            return completion
        if overflows_window(completion.prompt_tokens or exact_tokens or WorldTokenizer().count(text)):
            return replace(completion, text="", status="overflow", error=None)
        if completion.status == "ok" and (error := self._find_truncation(text, completion.prompt_tokens, exact_tokens)):
            return replace(completion, text="", status="error", error=error)
        return completion

    def _find_truncation(self, text: str, reported_tokens: int | None, exact_tokens: int | None) -> str | None:
        """Returns an error message unless the model is known to have received all of `text`."""
        if not self.may_truncate or (reported_tokens and exact_tokens and reported_tokens >= exact_tokens):
            return None
        # `tokenizer=` can be wrong, so only a shortfall against the server's own tokenizer is conclusive.
        has_shortfall = not self.tokenizer and 0 < (reported_tokens or 0) < 0.95 * (exact_tokens or 0)
        try:
            if not has_shortfall and not self._truncation_test.is_truncated(text, reported_tokens):
                return None
        except CallFailed as error:
            return str(error)
        return (
            f"the server silently truncated the prompt{f' to {reported_tokens:,} tokens' if reported_tokens else ''}. "
            "Increase its context size (for Ollama, OLLAMA_CONTEXT_LENGTH), or set window= to its actual size."
        )

    def _send_test_prompt(self, prompt: Prompt, needs_reply: bool) -> Completion:
        if needs_reply:
            prompt = replace(prompt, max_tokens=self.get_reply_budget(prompt))
        completion = self._chat_client.request_completion(prompt, allow_reasoning=needs_reply)
        if completion.prompt_tokens:
            self._overhead_token_counts.put(completion.prompt_tokens + (completion.output_tokens or 0))
        elif completion.sampling is not None:
            self._overhead_token_counts.put(super().count(prompt.text) + _TEMPLATE_TOKENS + prompt.max_tokens)
        return completion

    def _count_exact_tokens(self, text: str) -> int | None:
        from memspan.backbones.openai.connection import RequestError
        from memspan.backbones.openai.server import build_tokenize_request

        if self.tokenizer:
            return self.tokenizer.count(text)
        if self._server_info.tokenize_url is None:
            return None
        try:
            return len(
                self._connection.post_json(
                    self._server_info.tokenize_url, build_tokenize_request(self.target, text)
                ).get("tokens")
                or ()
            )
        except RequestError as error:
            raise CallFailed(f"the server's tokenize request failed: {error}") from None
