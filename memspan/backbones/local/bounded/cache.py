"""The state of a bounded KV cache, and the passes that advance it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from memspan.backbones.base import CacheSettings
from memspan.backbones.local.attention.kv_cache import KvBuffer, KvCache
from memspan.backbones.local.attention.kv_engine import SPARE_HISTORY_SLOTS, KvEngine
from memspan.backbones.local.attention.passes import PrefillComplete
from memspan.backbones.local.bounded.entries import TAGS, EntryFormat, StoredEntries, count_bytes
from memspan.backbones.local.bounded.eviction_pass import EvictionPass, plan_steps
from memspan.backbones.local.engine import Tokens
from memspan.errors import CallFailed

_TAG_BASE = 1 << 24  # above any token id. A tag is a token's index in the history times this, plus its id


@dataclass(frozen=True, eq=False)
class BoundedCache:
    """Immutable: reading tokens returns a new cache, so a pass that fails leaves the old one intact."""

    engine: KvEngine
    settings: CacheSettings
    formats: Sequence[EntryFormat]
    layers: Sequence[StoredEntries]
    fixed_state: KvCache  # without entries: what else the model keeps, such as a convolution's last inputs
    token_count: int = 0

    @classmethod
    def create_empty(cls, engine: KvEngine, settings: CacheSettings) -> "BoundedCache":
        layout = engine.cache_layout
        formats = [
            EntryFormat(settings, layout, shape, rotation)
            for shape, rotation in zip(layout.layer_shapes, engine.key_rotations, strict=True)
        ]
        return cls(engine, settings, formats, [{}] * len(formats), engine.create_cache())

    @property
    def entry_count(self) -> int:
        return self.layers[0]["keys"].shape[1] if self.token_count else 0

    @property
    def nbytes(self) -> int:
        return self.fixed_state.nbytes + sum(map(count_bytes, self.layers))

    @property
    def pass_length(self) -> int:
        interval, max_tokens = self.settings.policy.interval, self.settings.max_pass_tokens
        return max_tokens // interval * interval or max_tokens

    def read_pass(self, tokens: Tokens, is_final: bool = False) -> "BoundedCache":
        """Read `pass_length` tokens. With `is_final`, read up to that many, and cut the result to the capacity."""
        engine, fixed_state, is_lossless = self.engine, self.fixed_state.fork(), self.formats[0].is_lossless
        steps = list(plan_steps(self.settings, self.token_count, self.entry_count, len(tokens), is_final, is_lossless))
        positions = [
            step.prefix_count + offset for step in steps for offset in range(step.tokens.stop - step.tokens.start)
        ]
        eviction_pass = EvictionPass(
            engine.attention_kernel,
            [fixed_state],
            [len(tokens)],
            len(self.layers) - 1,
            settings=self.settings,
            formats=self.formats,
            layers=list(self.layers),
            steps=steps,
            tags=engine.make_tensor(
                [_TAG_BASE * index + token for index, token in enumerate(tokens, self.token_count)]
            ),
        )
        with suppress(PrefillComplete):
            engine.run_model(eviction_pass, engine.make_tensor(tokens), engine.make_tensor(positions), [0])
        if (flags := eviction_pass.nan_flags) and torch.stack([flag.to(engine.device) for flag in flags]).any():
            raise CallFailed(
                f"{self.settings.policy.label}: score_entries returned NaN. If the model's keys are not finite, "
                "try dtype=float32 or bfloat16"
            )
        token_count = self.token_count + len(tokens)
        return replace(self, layers=eviction_pass.layers, fixed_state=fixed_state, token_count=token_count)

    def read_final_tokens(self, tokens: Tokens) -> "BoundedCache":
        """Return the cache from which questions are answered. It must not be read into again."""
        cache = self
        for start in range(0, len(tokens), self.pass_length):
            end = start + self.pass_length
            cache = cache.read_pass(tokens[start:end], is_final=end >= len(tokens))
        return cache

    def list_intact_runs(self) -> list[list[int]]:
        """Return the runs of consecutive tokens whose entries are in every head of every layer."""
        if not self.token_count:
            return []
        head_tags = torch.cat([entries[TAGS].to(self.engine.device) for entries in self.layers])
        tags, head_counts = head_tags.unique(return_counts=True)
        intact_tags = tags[head_counts == len(head_tags)].cpu()
        run_starts = ((intact_tags // _TAG_BASE).diff() > 1).nonzero().flatten() + 1
        return [run.tolist() for run in (intact_tags % _TAG_BASE).tensor_split(run_starts)]

    def unpack_cache(self) -> KvCache:
        """Return a temporary copy in the model's dtype, which the engine continues like any other history."""
        buffer, entry_count = KvBuffer(), self.entry_count
        buffer.reserve_slots(entry_count, SPARE_HISTORY_SLOTS)
        for layer_index, entries in enumerate(self.layers if entry_count else ()):
            tensors = self.formats[layer_index].decode_entries(entries, self.token_count - entry_count)
            keys, values = (tensor.transpose(0, 1).to(self.engine.dtype) for tensor in tensors)
            for target, source in zip(buffer.get_layer(layer_index, keys, values), (keys, values), strict=True):
                target[0, :entry_count] = source
        return replace(self.fixed_state, buffer=buffer, slot_count=entry_count, position=entry_count)
