"""Whether a twin's training covers a task.

It compares the descriptions that the store keeps, so a report can also apply it to runs that stored no warnings.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from memspan.specs import parse_spec
from memspan.store.schema import Part, RunWarning

type TaskDescription = Mapping[str, Any]  # `spec` and `options`; an option that names a component has its own `spec`

# These position the facts or add examples, and leave the wording of statements, questions and answers unchanged.
_LAYOUT_OPTIONS = ("every", "facts", "place", "age", "shots")
_DATASET_KINDS = ("longmemeval", "ruler", "helmet", "history")
# Store format 1 did not record training tasks, so the pair released with it is recognised by its weights.
_FORMAT_1_TWIN_CHECKSUMS = (
    "a09434d494ca50575d3934036366a8df4501b6b0e62672384e65abe792c2c028",
    "4a8730548c57ed3fc16d4b8e1a37423d2f7cfdf76648908167395d1761811b32",
)
_FORMAT_1_TRAINING_TASKS: tuple[TaskDescription, ...] = (
    {"spec": "pets", "options": {"absent": 0}},
    {
        "spec": "needle",
        "options": {
            "every": 128,
            "filler": {"spec": "chat"},
            "absent": 0,
            "distractors": 0,
            "values": 1,
            "indirect": False,
        },
    },
)


def check_twin_training(task: TaskDescription, training_tasks: Sequence[TaskDescription]) -> RunWarning | None:
    """Return a warning if `task` is outside `training_tasks`. If those are unknown, only data sets are outside."""
    if mismatch := _find_mismatch(task, training_tasks):
        message = f"never trained on {mismatch}, so its scores there do not measure memory"
        return RunWarning("untrained_task", "invalid", message)
    return None


def check_stored_twin(task: Part, model: Part) -> RunWarning | None:
    """Return the warning of `check_twin_training`, as far as the stored parts alone determine it."""
    if model.detail.get("kind") != "twin" or "spec" not in task.detail:
        return None
    is_released_twin = model.detail.get("fingerprint", {}).get("sha256") in _FORMAT_1_TWIN_CHECKSUMS
    return check_twin_training(task.detail, _FORMAT_1_TRAINING_TASKS if is_released_twin else ())


def get_spec_name(spec_text: str) -> str:
    """Return `spec_text` without its options, and without the directories of its target."""
    spec = parse_spec(spec_text)
    return f"{spec.kind.lower()}:{PurePath(spec.target).name}".removesuffix(":")


def _find_mismatch(task: TaskDescription, training_tasks: Sequence[TaskDescription]) -> str | None:
    task_name = get_spec_name(task["spec"])
    if not training_tasks:
        return task_name if task_name.partition(":")[0] in _DATASET_KINDS else None
    option_differences = [
        [
            f"{name}={str(task['options'][name]).lower()}"
            for name, training_value in training_task["options"].items()
            if name not in (*_LAYOUT_OPTIONS, "filler") and task["options"].get(name, training_value) != training_value
        ]
        for training_task in training_tasks
        if get_spec_name(training_task["spec"]) == task_name
    ]
    if not option_differences:
        return task_name
    if all(option_differences):
        return ",".join([task_name, *min(option_differences, key=len)])
    if (filler_name := _get_filler_name(task)) and filler_name not in map(_get_filler_name, training_tasks):
        return f"the filler {filler_name}"
    return None


def _get_filler_name(task: TaskDescription) -> str | None:
    """Return None if the task's histories contain no filler."""
    options = task["options"]
    return get_spec_name(options["filler"]["spec"]) if options.get("every") or options.get("facts") else None
