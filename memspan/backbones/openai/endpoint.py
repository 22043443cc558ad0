"""A server's address and API key, and the rules that keep secrets out of stored and printed text."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from memspan.errors import InputError
from memspan.files import compute_digest

_OPENAI_BASE_URL = "https://api.openai.com/v1"
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# A path segment with a key's prefix, a parameter, a UUID, or 16 consecutive characters that mix letters and digits.
_SECRET_SEGMENT_PATTERN = re.compile(
    r"^(?:sk|gsk|hf|xai|key|token|secret)[-_]|=|[\da-f]{8}(?:-[\da-f]{4}){3}|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}",
    re.IGNORECASE,
)
# Any other key, such as the placeholders "x" and "ollama", can also be a word or a number in an answer.
_DISTINCTIVE_KEY_PATTERN = re.compile(r".{12,}|(?=.*\d)(?=.*\D).{6,}")


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    api_key: str = field(repr=False)
    key_hint: str  # appended to the message for a rejected key

    @property
    def is_openai(self) -> bool:
        return self.url == _OPENAI_BASE_URL

    @property
    def is_loopback(self) -> bool:
        return urlsplit(self.url).hostname in _LOOPBACK_HOSTS

    @property
    def public_url(self) -> str:
        """`url` with a digest in place of each secret in its path, for messages and fingerprints."""
        url = self.url
        for segment in _find_secret_segments(url, self.api_key):
            url = url.replace(f"/{segment}", f"/[{compute_digest(segment)[:8]}]")
        return url

    def redact_secrets(self, json_value: Any) -> Any:
        """Returns `json_value` without secrets, and without lone surrogates, which cannot be stored as UTF-8."""
        if isinstance(json_value, dict):
            return {self.redact_secrets(name): self.redact_secrets(value) for name, value in json_value.items()}
        if isinstance(json_value, list):
            return list(map(self.redact_secrets, json_value))
        if not isinstance(json_value, str):
            return json_value
        text = json_value.encode(errors="replace").decode()
        for secret in filter(None, (self.api_key, *_find_secret_segments(self.url, self.api_key))):
            if _DISTINCTIVE_KEY_PATTERN.fullmatch(secret):
                text = text.replace(secret, "[key]").replace(quote(secret, safe=""), "[key]")
            else:
                text = re.sub(rf"(?i:\b(bearer\s+|api.?key\W+)){re.escape(secret)}(?!\w)", r"\1[key]", text)
        return text


def resolve_endpoint(base_url: str | None, api_key_env: str | None, model_name: str) -> Endpoint:
    url = _validate_url(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI_BASE_URL)
    # OPENAI_API_KEY must not be sent to an arbitrary base_url from a shared sweep file.
    is_trusted_host = base_url is None or url == _OPENAI_BASE_URL or urlsplit(url).hostname in _LOOPBACK_HOSTS
    key_variable = api_key_env or ("OPENAI_API_KEY" if is_trusted_host else "")
    api_key = os.environ.get(key_variable, "").strip()
    if base_url and _find_secret_segments(url, api_key):
        raise InputError(
            "the path of base_url appears to contain a secret, and a spec is stored with the run. "
            "Put this URL in the environment variable OPENAI_BASE_URL instead."
        )
    if not api_key and (api_key_env or url == _OPENAI_BASE_URL):
        key_source = "the variable that api_key_env= names" if api_key_env else key_variable
        raise InputError(f"openai:{model_name} requires an API key, and {key_source} is not set")
    if not (api_key.isascii() and api_key.isprintable()):
        raise InputError(f"{key_variable} is not a valid API key: it contains non-ASCII or unprintable characters")
    key_hint = f"Check {key_variable}." if api_key else "Specify the key's environment variable with api_key_env=NAME."
    return Endpoint(url, api_key, key_hint)


def _validate_url(url: str) -> str:
    url = url.rstrip("/")
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or set(url) & set("@?#"):
        raise InputError("base_url must have the form http://HOST:PORT/v1, without credentials, a query or a fragment")
    return url if url_parts.path else f"{url}/v1"


def _find_secret_segments(url: str, api_key: str) -> list[str]:
    is_key_distinctive = _DISTINCTIVE_KEY_PATTERN.fullmatch(api_key)
    return [
        segment
        for segment in urlsplit(url).path.split("/")
        if _SECRET_SEGMENT_PATTERN.search(unquote(segment)) or (is_key_distinctive and api_key in unquote(segment))
    ]
