"""A sweep for each feature, at a usual size (scale 1) and at any multiple of it, on generated inputs."""

import json
import random
from pathlib import Path
from typing import Any

import memspan
from perf.harness import INSTANT_MODEL_SPEC
from tests.benchmark.helmet_samples import make_asqa_row, make_narrative_row
from tests.samples import write_json
from tests.tiny_models import generate_small_talk


def list_sweeps(directory: Path, scale: int) -> dict[str, dict[str, Any]]:
    """Return the settings of each sweep by name. Their input files are written to `directory`."""
    needle = {"task": "needle", "streams": 2, "model": INSTANT_MODEL_SPEC, "lengths": 40_000 * scale}
    twin = needle | {"strategy": "recurrent", "lengths": 4000 * scale}
    data = {"strategy": "rag,reading=direct", "model": INSTANT_MODEL_SPEC}
    paths = _write_inputs(directory / f"inputs-{scale}", scale)
    return {
        "`kv-cache`, 4 bits": twin | {"model": "twin:attention", "strategy": "kv-cache,capacity=256,bits=4"},
        "`kv-cache`, H2O": twin | {"model": "twin:attention", "strategy": "kv-cache,capacity=256,policy=h2o"},
        "`twin:mamba2`": twin | {"model": "twin:mamba2"},
        "`twin:gated-delta`": twin | {"model": "twin:gated-delta"},
        "`wrap_model`": twin | {"model": f"{__name__}:wrap_gru"},
        "`--memory-budget`, in streams": needle
        | {"model": "twin:attention", "strategy": "truncate", "memory_budget": "64k..512k"}
        | {"lengths": 1000, "streams": 2 * scale},
        "extractive `summarise`": needle | {"strategy": "summarise,writer=extractive"},
        "`combine`": needle | {"strategy": "combine,first=[summarise,writer=extractive],second=rag"},
        "`rag,max_hops=2`": needle | {"strategy": "rag,max_hops=2"},
        "option lists, in arms": needle
        | {"lengths": 2000, "strategy": f"truncate,window={', '.join(map(str, range(64, 64 + 4 * scale)))}"},
        "`agent-loop`": {"task": "agent-loop", "streams": 1, "lengths": 2000 * scale}
        | {"model": "tests.probes.agents:Agent", "strategy": ["truncate,window=512", "rag,reading=direct"]},
        "`locomo:`": data | {"task": f"locomo:{paths['locomo']}"},
        "`babilong:`": data | {"task": f"babilong:{paths['babi']}", "lengths": 4000 * scale},
        "`helmet:`, citations": data | {"task": f"helmet:{paths['asqa']}"},
        "`helmet:`, long QA": data | {"task": f"helmet:{paths['narrativeqa']}"},
        "`text:`": twin | {"task": f"text:{paths['book']}", "model": "twin:rwkv", "allow_invalid": True},
    }


def wrap_gru() -> memspan.Backbone:
    import torch

    class Gru(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256)
            self.gru = torch.nn.GRU(32, 32, batch_first=True)

        def init_state(self, batch_size: int) -> torch.Tensor:
            return torch.zeros(batch_size, 32)

        def forward(self, tokens: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            outputs, state = self.gru(self.embedding(tokens), state[None])
            return self.head(outputs), state[0]

    torch.manual_seed(0)
    return memspan.wrap_model(Gru(), name="gru", tokenizer="bytes")


def _write_inputs(directory: Path, scale: int) -> dict[str, Path]:
    directory.mkdir(exist_ok=True)
    sentences, rng = generate_small_talk(4000 * scale, f"features-{scale}"), random.Random(scale)
    book = "\n\n".join(" ".join(sentences[start : start + 8]) for start in range(0, len(sentences), 8))
    passages = [
        {"id": str(index), "title": "Notes", "text": text} for index, text in enumerate(book.split("\n\n")[:100])
    ]
    texts = {
        "book.txt": book,
        "babi.txt": "1 Nora went to the garden.\n2 Ivo went to the office.\n3 Where is Nora?\tgarden\t1\n" * 20,
        "asqa.jsonl": "\n".join(json.dumps(make_asqa_row(rng.sample(passages, 100))) for _ in range(10 * scale)),
        "narrativeqa.jsonl": "\n".join(json.dumps(make_narrative_row(book, text)) for text in sentences[:10]),
    }
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")
    conversations = [_make_conversation(str(index), rng.sample(sentences, 600), rng) for index in range(scale)]
    paths = {Path(name).stem: directory / name for name in texts}
    return paths | {"locomo": write_json(directory / "locomo.json", conversations)}


def _make_conversation(sample_id: str, sentences: list[str], rng: random.Random) -> dict[str, Any]:
    conversation: dict[str, Any] = {"speaker_a": "Ines", "speaker_b": "Tomas"}
    turns = [
        {"speaker": ("Ines", "Tomas")[index % 2], "dia_id": f"D{index // 24 + 1}:{index % 24 + 1}", "text": text}
        for index, text in enumerate(sentences)
    ]
    for number in range(1, len(turns) // 24 + 1):
        conversation[f"session_{number}_date_time"] = f"1:05 pm on {number} March, 2021"
        conversation[f"session_{number}"] = turns[24 * (number - 1) : 24 * number]
    questions = [
        {"question": f"Who said {turn['text']}", "answer": turn["speaker"], "evidence": [turn["dia_id"]], "category": 4}
        for turn in rng.sample(turns, 200)
    ]
    return {"sample_id": sample_id, "conversation": conversation, "qa": questions}
