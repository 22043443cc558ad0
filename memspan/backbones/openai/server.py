"""Server metadata, from endpoints that are not billed."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from memspan.backbones.openai.connection import AuthenticationError, Connection, RequestError
from memspan.backbones.openai.responses import get_typed_field
from memspan.errors import InputError
from memspan.specs.grammar import format_unknown_name
from memspan.text.replies import strip_reasoning

_TIMEOUT_SECONDS = 10.0
_STARTUP_RETRIES = 3
_HTTP_SERVICE_UNAVAILABLE = 503
_MAX_SUGGESTED_NAMES = 20

type ServerKind = Literal["openai", "llama.cpp", "ollama", "other"]


@dataclass(frozen=True)
class ServerInfo:
    kind: ServerKind
    window: int | None
    weights: str | None  # the path or repository of the served weights, if the server reports it
    weights_identity: dict[str, Any]  # all that distinguishes these weights from others; empty if nothing does
    tokenize_url: str | None
    slot_count: int | None  # the requests that the server runs at once
    template_opens_reasoning: bool  # if so, a reply starts inside a reasoning block, with no opening tag


def inspect_server(connection: Connection, model_name: str, *, require_listed: bool) -> ServerInfo:
    endpoint, entries_by_name = connection.endpoint, _list_models(connection)
    root_url = endpoint.url.removesuffix("/v1")

    def request_optional_route(path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        if not endpoint.is_openai:
            with suppress(RequestError, InputError):
                if body is None:
                    return connection.get_json(f"{root_url}/{path}", _TIMEOUT_SECONDS, retries=1)
                return connection.post_json(f"{root_url}/{path}", body, retries=1)
        return {}

    properties = request_optional_route("props")  # llama.cpp
    tokenize_response = request_optional_route("tokenize", build_tokenize_request(model_name, "a"))
    ollama_models = get_typed_field(request_optional_route("api/tags"), "models", list) or []
    template_tokens: list[Any] = []
    if "max_model_len" in tokenize_response:  # vLLM, which can apply its chat template
        chat_request = {"model": model_name, "messages": [{"role": "user", "content": "a"}], "return_token_strs": True}
        template_tokens = get_typed_field(request_optional_route("tokenize", chat_request), "token_strs", list) or []

    # Ollama lists NAME as NAME:latest, and Gemini as models/NAME. llama.cpp serves its one model under any name.
    listed_names = (model_name, f"{model_name}:latest", f"models/{model_name}")
    entry = next((entries_by_name[name] for name in listed_names if name in entries_by_name), {})
    if require_listed and entries_by_name and not entry and "model_path" not in properties:
        suggested_names = sorted(entries_by_name, key=lambda name: name[:4] != model_name[:4])[:_MAX_SUGGESTED_NAMES]
        raise InputError(
            f"{endpoint.public_url}: {format_unknown_name('model', model_name, suggested_names)} "
            "For an alias, add listed=false."
        )
    reported_windows = (
        tokenize_response.get("max_model_len"),
        entry.get("max_model_len"),
        (properties.get("default_generation_settings") or {}).get("n_ctx"),
    )
    weights = get_typed_field(properties, "model_path", str) or get_typed_field(entry, "root", str)
    ollama_entry: dict[str, Any] = next(
        (model for model in ollama_models if get_typed_field(model, "name", str) in listed_names), {}
    )
    weights_identity = {
        "path": None if weights == model_name and "/" not in model_name else weights,  # a bare name identifies nothing
        "digest": ollama_entry.get("digest"),
        "shape": _get_model_shape(entry or next(iter(entries_by_name.values()), {})) if weights else None,
        "files": _describe_weight_files(Path(weights)) if weights and endpoint.is_loopback else None,
    }
    kind: ServerKind = "openai" if endpoint.is_openai else "other"
    if "model_path" in properties or ollama_entry:
        kind = "llama.cpp" if "model_path" in properties else "ollama"
    return ServerInfo(
        kind=kind,
        window=next((window for window in reported_windows if isinstance(window, int) and window > 0), None),
        weights=weights,
        weights_identity={name: value for name, value in weights_identity.items() if value},
        tokenize_url=f"{root_url}/tokenize" if tokenize_response.get("tokens") else None,
        slot_count=max(get_typed_field(properties, "total_slots", int) or 0, 0) or None,
        template_opens_reasoning=_ends_inside_reasoning(template_tokens),
    )


def build_tokenize_request(model_name: str, text: str) -> dict[str, Any]:
    """vLLM reads `prompt`, and llama.cpp `content`."""
    return {"model": model_name, "prompt": text, "content": text, "add_special_tokens": False}


def _list_models(connection: Connection) -> dict[str, dict[str, Any]]:
    """Returns the entries of the optional models endpoint, by name."""
    endpoint = connection.endpoint
    try:
        entries = connection.get_json("models", _TIMEOUT_SECONDS, retries=_STARTUP_RETRIES).get("data") or []
    except AuthenticationError:
        if endpoint.is_openai or not endpoint.api_key:
            raise
        return {}  # Anthropic accepts a bearer token only for completions
    except RequestError as error:
        if error.status is None:
            raise InputError(f"cannot reach {endpoint.public_url}: {error}") from None
        if error.status == _HTTP_SERVICE_UNAVAILABLE:  # it reports no window yet, which would change the model's key
            raise InputError(f"{endpoint.public_url} is not ready yet: {error}") from None
        return {}
    return {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}


def _get_model_shape(entry: dict[str, Any]) -> dict[str, int]:
    """Returns llama.cpp's parameter count and size in bytes."""
    return {name: value for name in ("n_params", "size") if (value := get_typed_field(entry.get("meta"), name, int))}


def _describe_weight_files(path: Path) -> list[tuple[int, int]]:
    """Returns each file's size and modification time, which change when weights are replaced at the same `path`."""
    if not path.is_absolute():  # it is relative to the server's working directory
        return []
    try:
        file_stats = map(Path.stat, sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
        return [(file_stat.st_size, file_stat.st_mtime_ns) for file_stat in file_stats]
    except OSError:  # the path is inside a container, or belongs to another user
        return []


def _ends_inside_reasoning(template_tokens: list[Any]) -> bool:
    # The last token may be a newline, in the vocabulary's own spelling.
    return any(strip_reasoning("".join(map(str, template_tokens[-count:]))) is None for count in (1, 2))
