"""An `hf:` backbone with random weights at a real model's shape, so that the GPU benchmark needs no download."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from memspan import Prompt, option
from memspan.backbones.chat_format import ChatFormat
from memspan.backbones.local.codec import Codec
from memspan.backbones.transformers.backbone import Transformers
from memspan.text.greedy import load_world_tokenizer

SHAPES = {
    "8b": {
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256,
    },
    "tiny": {
        "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": 65536,
    },
}  # fmt: skip
SWEEP_REPLY_TOKENS = 8


@dataclass(frozen=True)
class _FixedLengthFormat(ChatFormat):
    """Random weights never end a reply, so a probe's reply is given the length of a real one."""

    def get_reply_budget(self, prompt: Prompt) -> int:
        return SWEEP_REPLY_TOKENS if prompt.cue else prompt.max_tokens


def format_token_ids(token_ids: Any) -> str:
    """A sweep's reply ends in a full stop, so that it is complete and is not requested again."""
    return " ".join(map(str, token_ids)) + "." * (len(token_ids) == SWEEP_REPLY_TOKENS)


class RandomLlama(Transformers):
    """It uses the reference tokenizer, so a checkpoint of 128k is 128k of its own tokens."""

    target: str = option("8b", "the shape")

    checkpoint_fingerprint: ClassVar[dict[str, Any]] = {}

    @cached_property
    def config(self) -> Any:
        rope_parameters = {"rope_type": "default", "rope_theta": 500_000.0}
        special_tokens = {"bos_token_id": None, "eos_token_id": None}
        return LlamaConfig(
            **SHAPES[self.target], **special_tokens, max_position_embeddings=1 << 18, rope_parameters=rope_parameters
        )

    def make_codec(self) -> Codec:
        return Codec(load_world_tokenizer().encode, format_token_ids, _FixedLengthFormat("", "\n"), (), frozenset())

    def load_model(self) -> Any:
        device, dtype = self.placement
        torch.manual_seed(0)
        with device:
            model = AutoModelForCausalLM.from_config(LlamaConfig(**self.config.to_dict()), dtype=dtype)
        return model.eval().requires_grad_(False)
