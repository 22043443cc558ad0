"""The base class of memory strategies."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

from memspan.backbones.base import Backbone
from memspan.events import Answer, EvidenceLoss, Footprint, Question, Session
from memspan.memory_strategies import templates
from memspan.memory_strategies.reader import Reader
from memspan.specs import Builder, Component

# Set while `start` runs, so that a memory that it constructs and starts gets the same reader.
_STARTING_READER: ContextVar[Reader] = ContextVar("starting_reader")


class Memory(Component):
    """Options are dataclass fields. `start` initialises the state, once per history."""

    part_role: ClassVar[str] = "strategy"
    evidence_only: ClassVar[bool] = False  # if True, the driver writes only each question's evidence

    @cached_property
    def reader(self) -> Reader:
        if (reader := _STARTING_READER.get(None)) is None:
            raise RuntimeError("this memory has no reader; create it with `memory.create_instance(self.reader)`")
        return reader

    @property
    def miss_cause(self) -> EvidenceLoss:
        """The reason why a text of the history is not among what this memory recalls."""
        return EvidenceLoss.NOT_RECALLED

    def create_instance(self, reader: Reader) -> Self:
        """Return an empty memory that has the same options and answers through `reader`.

        The memories that it holds, in its options or in attributes that `start` sets, are started too.
        """
        memory = replace(self)
        for name in self.get_options():
            if isinstance(value := getattr(self, name), Memory):
                setattr(memory, name, value.create_instance(self.create_member_reader(reader)))
        memory._start_with_reader(reader)
        return memory

    def _start_with_reader(self, reader: Reader) -> None:
        self.reader = reader
        for name, option_field in self.get_options().items():  # a memory constructed in Python has specs as defaults
            if (role := option_field.metadata.get("names")) and isinstance(spec := getattr(self, name), str):
                setattr(self, name, Builder().build_and_prepare(role, spec))
        token = _STARTING_READER.set(reader)
        try:
            self.start()
            for member in self._get_members():
                if "reader" not in vars(member):
                    member._start_with_reader(self.create_member_reader(reader))
        finally:
            _STARTING_READER.reset(token)
            for memory in (*self._get_members(), self):  # closed in reverse order
                memory._register_close()

    def create_member_reader(self, reader: Reader) -> Reader:
        """Return the reader for a memory that this one holds."""
        return reader

    def _get_members(self) -> list["Memory"]:
        values = (list(value.values()) if isinstance(value, dict) else value for value in vars(self).values())
        candidates = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
        return [candidate for candidate in candidates if isinstance(candidate, Memory)]

    def _register_close(self) -> None:
        """Make the reader call `close`. Only the first call has an effect, since a holder may call it too."""
        attributes = vars(self)
        if type(self).close is Memory.close or "close" in attributes or "reader" not in attributes:
            return

        def close_once() -> None:
            attributes["close"] = lambda: None
            type(self).close(self)

        attributes["close"] = close_once
        self.reader.exit_stack.callback(lambda: self.close())

    @property
    def unbudgeted_defaults(self) -> Mapping[str, int]:
        """The options that a memory budget sizes if they are None, each with its value when there is no budget."""
        return {}

    def get_identity_settings(self, get_nested_key: Callable[[Component], str | None]) -> dict[str, Any]:
        return {**self.unbudgeted_defaults, **super().get_identity_settings(get_nested_key)}

    def get_explicit_defaults(self) -> list[str]:
        """Return the options that are set to their default, which changes a result only under a memory budget."""
        option_names = [name for name, default in self.unbudgeted_defaults.items() if getattr(self, name) == default]
        for name in self.get_options():
            if isinstance(member := getattr(self, name), Memory):
                option_names += [f"{name}.{member_option}" for member_option in member.get_explicit_defaults()]
        return option_names

    def render_templates(self) -> dict[str, str]:
        return templates.render_reader_templates()

    def unsuited(self, backbone: Backbone) -> str | None:
        """Return the reason why this strategy is incompatible with `backbone`, or None."""
        return None

    def explain_unsuited(self, backbone: Backbone) -> str | None:
        """Like `unsuited`, but also cover the options that a subclass inherits."""
        return self.unsuited(backbone)

    def start(self) -> None:
        pass

    def close(self) -> None:
        """Release what `start` acquired. Called once when the history ends, even after an error in `start`."""

    def write(self, session: Session) -> None:
        raise self._make_not_implemented_error("write(session)")

    def read(self, questions: Sequence[Question]) -> list[Answer]:
        """Return one answer per question. Must not mutate the memory."""
        raise self._make_not_implemented_error("read(questions)")

    def footprint(self) -> Footprint:
        raise self._make_not_implemented_error("footprint()")

    def save_state(self) -> bytes | None:
        """Serialise the state, if it is small and expensive to rebuild, so that a long stream can resume."""
        return None

    def restore_state(self, serialised_state: bytes) -> None:
        raise self._make_not_implemented_error("restore(serialised_state)")

    def _make_not_implemented_error(self, signature: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} must define {signature}")


def count_text_bytes(*texts: str) -> int:
    return sum(len(text.encode(errors="replace")) for text in texts)
