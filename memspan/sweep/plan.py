"""Turns settings into arms and episodes, validating them before any work starts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from memspan.backbones.base import Backbone
from memspan.backbones.wrapped.backbone import refuse_duplicate_modules
from memspan.episodes import Episode, Scope, Selection, Task
from memspan.errors import InputError
from memspan.files import compute_digest
from memspan.inference.journal import Journal
from memspan.judges.base import Judge
from memspan.memory_strategies.base import Memory
from memspan.memory_strategies.reader import Reader
from memspan.specs import Builder, Component
from memspan.specs.sizes import format_size
from memspan.store import Part, RunWarning
from memspan.store.reading import read_task_lengths
from memspan.store.stored_arms import ARMS_KEY, SCOPE_KEYS, StoredArm, select_settings
from memspan.sweep.config import Group, Sweep
from memspan.sweep.continuations import explain_unscorable_arm
from memspan.sweep.expansion import MAX_EPISODES, expand_sweep
from memspan.sweep.validation import validate_arms
from memspan.text.reference_tokenizer import ReferenceTokenizer

_EXAMPLE_SPECS = {"task": "needle", "strategy": "full", "model": "twin:attention"}


@dataclass(frozen=True)
class Arm:
    task: Task
    strategy: Memory
    model: Backbone
    scope: Scope
    selection: Selection
    memory_budget: int | None = None
    warnings: tuple[RunWarning, ...] = ()  # stored with the arm

    @property
    def episodes(self) -> Sequence[Episode]:
        return self.selection.episodes

    @property
    def name(self) -> str:
        budget = f" in {format_size(self.memory_budget)}" if self.memory_budget else ""
        return f"{self.task.short_name} · {self.strategy.label}{budget} · {self.model.short_name}"

    @property
    def has_prices(self) -> bool:
        """Whether the rows record money. The journal does not see calls to a model nested in `model`."""
        return bool(self.model.prices or _list_priced_models([self.strategy]))

    def get_components(self) -> list[Component]:
        return flatten_components([self.task, self.strategy, self.model])

    def create_reader(self, journal: Journal, keep_prompts: bool = False) -> Reader:
        modes = {"is_plain_text": self.task.is_plain_text, "is_closed_loop": self.task.is_closed_loop}
        return Reader(self.model, journal, self.scope.yardstick, keep_prompts, self.memory_budget, **modes)

    def get_parts(self) -> tuple[Part, Part, Part]:
        task = make_task_part(self.task, self.scope, self.selection)
        metadata = {"fixed_state": self.model.has_fixed_state, **self.model.get_metadata()}
        strategy = make_part(self.strategy)
        if self.memory_budget and (option_names := self.strategy.get_explicit_defaults()):
            strategy = replace(strategy, key=compute_digest([strategy.key, option_names]), format1_key=None)
        return task, strategy, make_part(self.model, **metadata)


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    arms: list[Arm]
    judge: Judge
    notes: list[str]
    out: Path

    def dump_settings(self) -> dict[str, Any]:
        """Return the settings to store, with a record of each arm from which the run can be repeated."""
        settings = self.sweep.dump_effective_settings()
        stored_arms = [
            StoredArm(
                tuple(str(component.spec) for component in (arm.task, arm.strategy, arm.model)),
                tuple(part.key for part in arm.get_parts()),
                arm.memory_budget or 0,
                select_settings(settings | {key: getattr(arm.scope, key) for key in SCOPE_KEYS}),
            )
            for arm in self.arms
        ]
        return settings | {ARMS_KEY: [arm.encode_record() for arm in stored_arms]}

    def sort_arms_by_model(self) -> list[int]:
        """Return the arm indices in an order that loads each model once."""
        models = list(dict.fromkeys(arm.model for arm in self.arms))
        return sorted(range(len(self.arms)), key=lambda arm_index: models.index(self.arms[arm_index].model))


def make_part(component: Component, **detail: Any) -> Part:
    detail = component.get_description() | detail
    if prices := [model.prices for model in _list_priced_models([component])]:
        detail["prices"] = prices
    return Part(component.part_role, component.key, component.label, detail, component.format1_key)


def _list_priced_models(components: Iterable[Component]) -> list[Backbone]:
    return [model for model in flatten_components(components) if isinstance(model, Backbone) and model.prices]


def _check_prices(arms: Sequence[Arm]) -> None:
    prices_by_key: dict[str, object] = {}
    for model in _list_priced_models(component for arm in arms for component in (arm.strategy, arm.model)):
        if prices_by_key.setdefault(model.key, model.prices) != model.prices:
            raise InputError(f"{model.short_name} is given two prices; name it with the same prices everywhere")


def make_task_part(task: Task, scope: Scope, selection: Selection) -> Part:
    unit, tokenizer = "facts" if scope.facts else "tokens", scope.yardstick
    part = make_part(
        task,
        seed=scope.seed,
        tokenizer=str(tokenizer.spec),
        unit=unit,
        notes=selection.notes,
        excluded_streams=selection.excluded_streams,
    )
    format1_variant = selection.variant if selection.format1_variant is None else selection.format1_variant
    return replace(
        part,
        key=compute_digest([part.key, scope.seed, tokenizer.key, unit, selection.variant]),
        format1_key=part.format1_key
        and compute_digest([part.format1_key, scope.seed, tokenizer.format1_key, unit, format1_variant]),
    )


def _get_output_directory(sweep: Sweep, first_task: Task) -> Path:
    return (sweep.out or Path("runs", first_task.spec.kind)).expanduser()


def flatten_components(components: Iterable[Component]) -> list[Component]:
    return list(
        dict.fromkeys(
            nested_component for component in components for nested_component in (*component.iter_nested(), component)
        )
    )


def make_plan(sweep: Sweep) -> Plan:
    builder = Builder()
    sweep = expand_sweep(builder, sweep)
    groups = sweep.get_groups()
    judge, yardstick = builder.build("judge", sweep.judge), builder.build("tokenizer", sweep.tokenizer)
    # Specs are checked first, then files, then models, since each step is slower than the one before.
    components_by_group = [
        (
            group,
            _build_components(builder, group, "task"),
            _build_components(builder, group, "strategy"),
            _build_components(builder, group, "model"),
        )
        for group in groups
    ]
    for component in flatten_components(
        [yardstick, *(task for _, tasks, _, _ in components_by_group for task in tasks)]
    ):
        component.prepare()
    selections = _select_episodes(
        (task, _make_scope(group, yardstick)) for group, tasks, _, _ in components_by_group for task in tasks
    )
    output_directory = _get_output_directory(sweep, next(iter(selections))[0])
    selections = _align_selections(selections, output_directory)
    for component in flatten_components(
        [
            *(component for _, _, strategies, models in components_by_group for component in (*strategies, *models)),
            judge,
        ]
    ):
        component.prepare()

    arms, notes = (
        [],
        [f"{task.label}: {note}" for (task, _), selection in selections.items() for note in selection.notes],
    )
    for group, tasks, strategies, models in components_by_group:
        scope = _make_scope(group, yardstick)
        for model, strategy in product(models, strategies):
            if reason := strategy.explain_unsuited(model) or _check_budget_support(model, group):
                notes.append(f"left out {strategy.label} with {model.label}: {reason}")
                continue
            for task in tasks:
                if task.is_closed_loop and not model.can_write:
                    notes.append(f"left out {task.label} with {model.label}: the model cannot write thoughts")
                elif reason := explain_unscorable_arm(task, strategy, model):
                    notes.append(f"left out {task.label} under {strategy.label} with {model.label}: {reason}")
                else:
                    arm = Arm(task, strategy, model, scope, selections[task, scope])
                    arms += [replace(arm, memory_budget=budget) for budget in group.memory_budget] or [arm]
            if sweep.loglik and not model.can_score:
                notes.append(f"{model.label} cannot score text, so its rows have no gold_loglik")
    arms = list({(arm.task, arm.strategy, arm.model, arm.scope, arm.memory_budget): arm for arm in arms}.values())
    _check_episode_count(sum(len(arm.episodes) for arm in arms))
    _check_prices(arms)
    arms, validation_notes = validate_arms(arms, judge, output_directory, sweep.allow_invalid)
    notes = list(dict.fromkeys(notes + validation_notes))
    if not arms:
        raise InputError("nothing to run: " + "; ".join(notes))
    return Plan(sweep, arms, judge, notes, output_directory)


def _check_budget_support(model: Backbone, group: Group) -> str | None:
    if not group.memory_budget or model.predict_state_bytes(1) is not None:
        return None
    hint = "add config=NAME, its repository on the Hub" if "config" in model.get_options() else "use another model"
    return f"--memory-budget needs the size of the model's cache or state, which is unknown; {hint}"


def _select_episodes(requests: Iterable[tuple[Task, Scope]]) -> dict[tuple[Task, Scope], Selection]:
    selections, total_count = {}, 0
    for task, scope in dict.fromkeys(requests):
        selections[task, scope] = task.select(scope)
        total_count += len(selections[task, scope].episodes)
        _check_episode_count(total_count)  # before the remaining episodes are created
    return selections


def _align_selections(
    selections: dict[tuple[Task, Scope], Selection], output_directory: Path
) -> dict[tuple[Task, Scope], Selection]:
    """Give each selection the exclusions and notes of its whole curve, whose other lengths may be stored already."""
    task_keys = {
        (task, scope): make_task_part(task, scope, selection).key
        for (task, scope), selection in selections.items()
        if scope.lengths and selection.variant
    }
    curve_lengths = defaultdict(set, read_task_lengths(output_directory) if task_keys else {})
    for (_, scope), task_key in task_keys.items():
        curve_lengths[task_key].update(scope.lengths)
    aligned_selections = dict(selections)
    for (task, scope), task_key in task_keys.items():
        selection, lengths = selections[task, scope], tuple(sorted(curve_lengths[task_key]))
        curve = selection if lengths == scope.lengths else task.select(replace(scope, lengths=lengths))
        excluded_streams = set(curve.excluded_streams)
        aligned_selections[task, scope] = replace(
            selection,
            episodes=[episode for episode in selection.episodes if episode.stream not in excluded_streams],
            notes=curve.notes,
            excluded_streams=curve.excluded_streams,
        )
    return aligned_selections


def _check_episode_count(total_count: int) -> None:
    if total_count > MAX_EPISODES:
        raise InputError(
            f"the sweep has at least {total_count:,} episodes over its arms, and the limit is {MAX_EPISODES:,}"
        )


def _build_components(builder: Builder, group: Group, role: str) -> list[Any]:
    if not (specs := getattr(group, role)):
        raise InputError(f"name a {role}, as in --{role} {_EXAMPLE_SPECS[role]}; `memspan list` shows them all")
    components = [builder.build(role, spec) for spec in specs]
    refuse_duplicate_modules(components)
    return list(dict.fromkeys(components))


def _make_scope(group: Group, yardstick: ReferenceTokenizer) -> Scope:
    if group.lengths and group.facts:
        raise InputError("give --lengths or --facts, not both; facts=N on a probe holds its facts fixed")
    if (total_count := group.streams * max(len(group.lengths), len(group.facts))) > MAX_EPISODES:
        raise InputError(f"streams times checkpoints is {total_count:,}, and the limit is {MAX_EPISODES:,}")
    return Scope(group.lengths, group.facts, group.streams, group.questions, group.limit, group.seed, yardstick)
