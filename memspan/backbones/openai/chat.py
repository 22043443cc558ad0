"""Sends chat-completion requests, with the parameters that the server accepts."""

import re
import time
import zlib
from contextlib import nullcontext
from dataclasses import replace
from threading import Semaphore
from typing import Any

from memspan.backbones.base import Completion, Prompt
from memspan.backbones.openai.connection import Connection, RequestError
from memspan.backbones.openai.responses import parse_completion
from memspan.backbones.openai.server import ServerInfo, ServerKind
from memspan.errors import InputError

_ADDITIVE_PENALTIES: dict[str, float] = {"presence_penalty": 0, "frequency_penalty": 0}
# A penalty applies to prompt tokens too, so it hinders copying from the history. These values disable the defaults.
_NEUTRAL_PENALTIES: dict[ServerKind, dict[str, float]] = {
    "openai": {},
    "llama.cpp": {"repeat_penalty": 1, **_ADDITIVE_PENALTIES},
    "ollama": _ADDITIVE_PENALTIES,  # its OpenAI-compatible API ignores `repeat_penalty`
    "other": {"repetition_penalty": 1},
}
_UNSUPPORTED_PATTERN = re.compile(
    r"support|deprecat|unknown|unrecogni[sz]ed|unexpected|extra|additional|not (?:allowed|permitted)|only",
    re.IGNORECASE,
)
_MODERATION_PATTERN = re.compile(r"flagged|moderation|content.(?:policy|filter)", re.IGNORECASE)


class ChatClient:
    """`extra_reasoning_tokens` is added to the reply limit of a model that rejects `max_tokens`."""

    def __init__(
        self,
        connection: Connection,
        server_info: ServerInfo,
        model_name: str,
        reasoning_effort: str | None,
        extra_reasoning_tokens: int,
    ) -> None:
        self._connection, self._server_info, self._model_name = connection, server_info, model_name
        self._reasoning_effort, self._extra_reasoning_tokens = reasoning_effort, extra_reasoning_tokens
        self._penalties = _NEUTRAL_PENALTIES[server_info.kind]
        self._unsupported_parameters: set[str] = set()
        # Acquired for each request, because time in the server's queue would count towards `seconds` and `timeout`.
        self._semaphore = Semaphore(server_info.slot_count) if server_info.slot_count else nullcontext()

    def request_completion(self, prompt: Prompt, allow_reasoning: bool = True) -> Completion:
        """Sends `prompt.text` and `prompt.max_tokens` as they are. A failure of this prompt alone gets a status."""
        try:
            return self._send_request(prompt, allow_reasoning)
        except RequestError as error:
            if error.is_overflow:
                return Completion(status="overflow")
            if error.status == 404 or (error.status == 403 and self._is_model_forbidden(error)):
                url = self._connection.endpoint.public_url
                raise InputError(f"{url} rejects requests for the model {self._model_name}: {error}") from None
            return Completion(status="error", error=str(error))

    def _is_model_forbidden(self, error: RequestError) -> bool:
        """Distinguishes a 403 for the model from a 403 for one prompt, if necessary by sending a harmless prompt."""
        if _MODERATION_PATTERN.search(str(error)):
            return False
        try:
            self._send_request(Prompt("Hello.", max_tokens=16), allow_reasoning=False)
        except RequestError as control_error:
            return control_error.status == 403
        return False

    def _send_request(self, prompt: Prompt, allow_reasoning: bool) -> Completion:
        settings = self._build_settings(prompt, allow_reasoning)
        body = {"model": self._model_name, "messages": [{"role": "user", "content": prompt.text}], **settings}
        try:
            with self._semaphore:
                start_time = time.perf_counter()
                response = self._connection.post_json("chat/completions", body, required_field="choices")
        except RequestError as error:
            if not (rejected_parameters := self._find_rejected_parameters(error) & settings.keys()):
                raise
            self._unsupported_parameters.update(rejected_parameters)
            return self._send_request(prompt, allow_reasoning)
        return replace(
            parse_completion(response, self._server_info.template_opens_reasoning),
            seconds=time.perf_counter() - start_time,
            sampling={"temperature": "server default"} | settings,
        )

    def _build_settings(self, prompt: Prompt, allow_reasoning: bool) -> dict[str, Any]:
        # Try `max_tokens` first, because Ollama ignores `max_completion_tokens`.
        settings: dict[str, Any] = {"temperature": prompt.temperature, "max_tokens": prompt.max_tokens}
        settings |= self._penalties
        if prompt.temperature:
            settings["seed"] = zlib.crc32(prompt.seed.encode()) >> 1
        if self._reasoning_effort:
            settings["reasoning_effort"] = self._reasoning_effort
        settings = {name: value for name, value in settings.items() if name not in self._unsupported_parameters}
        if "max_tokens" not in settings:
            extra_tokens = self._extra_reasoning_tokens if allow_reasoning else 0
            settings["max_completion_tokens"] = prompt.max_tokens + extra_tokens
        return settings

    def _find_rejected_parameters(self, error: RequestError) -> set[str]:
        message = str(error).lower()
        if error.status not in (400, 422) or error.is_overflow:
            return set()
        if named_penalties := {name for name in self._penalties if name in message}:
            return named_penalties
        if not _UNSUPPORTED_PATTERN.search(message):
            return set()
        named_parameters = {name for name in ("max_tokens", "temperature", "seed") if name in message}
        # A server that does not name the parameter most probably rejects one that OpenAI's API lacks.
        return named_parameters or (
            set(self._penalties) if re.search("param|field|argument|propert", message) else set()
        )
