from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from memspan.errors import InputError, summarise_validation_error
from memspan.specs.grammar import format_unknown_name


def validate_settings[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Validate a user's settings, and raise InputError with the first error."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        field_path, reason = summarise_validation_error(error)
        key = field_path.partition(".")[0]
        if error.errors()[0]["type"] == "extra_forbidden":
            raise InputError(format_unknown_name("key", key, model.model_fields)) from None
        raise InputError(f"{key}: {reason}" if key else reason) from None
