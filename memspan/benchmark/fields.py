"""Pydantic field types that accept the value formats commonly found in data files."""

import re
import unicodedata
from datetime import datetime
from decimal import Decimal
from functools import cache
from itertools import product
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, model_validator

from memspan.benchmark.content import ContentRenderer, is_blank
from memspan.benchmark.dates import parse_date
from memspan.benchmark.field_names import is_misspelling, normalise_field_names

_ROLE_ALIASES = {"human": "user", "ai": "assistant", "model": "assistant", "gpt": "assistant", "bot": "assistant"}


def coerce_text(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | Decimal):
        return re.sub(r"\.0+$", "", str(value))
    return value


def _coerce_content(value: Any) -> Any:
    if isinstance(value, str):
        return value
    renderer = ContentRenderer()
    text = renderer.render_value(coerce_text(value), "content")
    if media_values := [skipped_value for skipped_value in renderer.skipped_values if skipped_value.is_media]:
        raise ValueError(f"a part of type {media_values[0].name} is not text; remove it")
    return text


def normalise_unicode(value: Any) -> Any:
    """Convert every string to NFC, because a decomposed accent would not match a typed quote, id or query."""
    if isinstance(value, dict):
        return {key: normalise_unicode(item) for key, item in value.items()}
    if isinstance(value, list):
        return [normalise_unicode(item) for item in value]
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def normalise_role(role: str) -> str:
    role = unicodedata.normalize("NFKC", role).strip().lower().rstrip(".:")
    return _ROLE_ALIASES.get(role, role)


Text = Annotated[str, BeforeValidator(coerce_text)]
Id = Annotated[Text, AfterValidator(str.strip)]
TextList = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Date = Annotated[datetime, BeforeValidator(parse_date)]
Role = Annotated[str, AfterValidator(normalise_role)]


class LenientModel(BaseModel):
    """A model that accepts field names in any letter case, and ignores unknown fields unless they are misspellings."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _validate_field_names(cls, raw_record: Any) -> Any:
        aliases_by_name = _get_aliases_by_name(cls)
        if not isinstance(raw_record, dict) or raw_record.keys() <= aliases_by_name.keys():
            return raw_record
        record = normalise_field_names(raw_record)
        names = [name for name, value in record.items() if not is_blank(value)]
        absent_names = [name for name, aliases in aliases_by_name.items() if aliases.isdisjoint(names)]
        for name, absent_name in product([name for name in names if name not in aliases_by_name], absent_names):
            if is_misspelling(name, absent_name):
                raise ValueError(f"unknown field '{name}'; rename it to '{absent_name}', or remove it if unrelated")
        return record


@cache
def _get_aliases_by_name(model: type[BaseModel]) -> dict[str, set[str]]:
    """Map each field name that `model` accepts to all the names of the same field."""
    alias_lists = [
        list(map(str, field.validation_alias.choices)) if isinstance(field.validation_alias, AliasChoices) else [name]
        for name, field in model.model_fields.items()
    ]
    return {name: set(aliases) for aliases in alias_lists for name in aliases}


class Message(LenientModel):
    role: Role
    content: Annotated[str, BeforeValidator(_coerce_content)]
    has_answer: bool | None = None
