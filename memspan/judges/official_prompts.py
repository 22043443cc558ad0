"""Read the judge prompts from a LongMemEval checkout. Its script is parsed, never executed."""

import ast
from pathlib import Path

from memspan.errors import InputError
from memspan.files import read_text, require_file

_SCRIPT_PATH = "src/evaluation/evaluate_qa.py"
_MAX_SCRIPT_CHARACTERS = 1 << 20
_PLACEHOLDER = "{}"  # for the question, the gold answer and the response, in that order
_ABSTENTION = "abstention"
_DEFAULT_TYPE = "multi-session"
_REQUIRED_KEYS = (_DEFAULT_TYPE, "temporal-reasoning", "knowledge-update", "single-session-preference", _ABSTENTION)


def read_official_templates(path: Path) -> dict[str, str]:
    """Return the template of each question type and of abstention. `path` is the checkout or its `evaluate_qa.py`."""
    script_path = require_file(path / _SCRIPT_PATH if path.is_dir() else path)
    try:
        module = ast.parse(read_text(script_path, _MAX_SCRIPT_CHARACTERS))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise InputError(f"official={path}: {script_path} is not valid Python: {error}") from error
    templates: dict[str, str] = {}
    for branch in ast.walk(module):
        if not isinstance(branch, ast.If):
            continue
        if template := _find_template(branch.body):
            templates |= dict.fromkeys(_find_strings(branch.test), template)
        if ast.unparse(branch.test) == f"not {_ABSTENTION}" and (template := _find_template(branch.orelse)):
            templates[_ABSTENTION] = template
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in templates]:
        raise InputError(f"official={path}: {script_path} has no prompt template for {', '.join(missing_keys)}")
    return templates


def render_official_prompt(
    templates: dict[str, str], question_type: str, unanswerable: bool, values: tuple[str, str, str]
) -> str:
    template = templates.get(_ABSTENTION if unanswerable else question_type, templates[_DEFAULT_TYPE])
    return "".join(text + value for text, value in zip(template.split(_PLACEHOLDER), (*values, ""), strict=True))


def _find_strings(node: ast.AST) -> list[str]:
    return [child.value for child in ast.walk(node) if isinstance(child, ast.Constant) and isinstance(child.value, str)]


def _find_template(statements: list[ast.stmt]) -> str | None:
    strings = (
        text for statement in statements if isinstance(statement, ast.Assign) for text in _find_strings(statement)
    )
    return next((text for text in strings if text.count(_PLACEHOLDER) == 3), None)
