from typing import ClassVar, Literal

from memspan.backbones.base import Backbone
from memspan.memory_strategies.full import Full
from memspan.specs.kinds import get_built_in_kind


class Recurrent(Full):
    """Only the model's fixed-size state. There is no window."""

    recall_kind: ClassVar[Literal["everything", "state"]] = "state"

    def unsuited(self, backbone: Backbone) -> str | None:
        if backbone.has_fixed_state:
            return None
        if get_built_in_kind(type(backbone)) is None:
            return (
                "recurrent requires a fixed-size state; if this plug-in has one, its has_fixed_state must return True"
            )
        return "the model's state grows with the history; recurrent requires a fixed-size state"

    def save_state(self) -> bytes | None:
        return None if self.reader.keep_prompts else self._context.save_state()

    def restore_state(self, serialised_state: bytes) -> None:
        self._context.restore_state(serialised_state)
