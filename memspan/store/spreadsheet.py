import json
import re
from typing import Any

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula. A mapping becomes JSON."""
    if isinstance(cell, dict):
        return json.dumps(cell)
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell
