"""Baselines that answer a sweep's prompts. Each takes memspan's rows, and returns seconds and responses."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from memspan.backbones.base import truncate_at_stop
from perf.timing import SMOLLM2, THREAD_COUNT, BenchmarkRunner, TimedResult, time_call
from perf.transformers_baselines import Rows, TransformersBaselines, group_by_length

MAX_NEW_TOKENS, STOP_SEQUENCES = 8, ["\n", "."]


class Baselines(TransformersBaselines):
    """On SmolLM2."""

    def __init__(self, bench: BenchmarkRunner) -> None:
        self._bench = bench
        self._tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(bench.device)
        super().__init__(model, self._tokenizer.encode, self._decode_reply, self._is_stop_token, MAX_NEW_TOKENS)

    def run_lm_eval(self, rows: Rows, sample_size: int) -> TimedResult:
        """Times `sample_size` questions per length and extrapolates, since each has the same cost."""
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        harness = HFLM(
            self._model, tokenizer=self._tokenizer, batch_size=1 if self._bench.device == "cpu" else sample_size
        )
        total_seconds, responses = 0.0, []
        for group in group_by_length(rows):
            settings = {"until": STOP_SEQUENCES, "max_gen_toks": MAX_NEW_TOKENS, "do_sample": False}
            requests = [
                Instance("generate_until", {}, (row["prompt"], dict(settings)), 0) for row in group[:sample_size]
            ]
            seconds, texts = time_call(lambda requests=requests: harness.generate_until(requests, disable_tqdm=True))
            total_seconds += seconds * len(group) / len(requests)
            responses += [text.strip() for text in texts] + [None] * (len(group) - len(requests))
        return total_seconds, responses

    def run_llama_cpp(self, rows: Rows, model: Path, slot_count: int) -> TimedResult:
        with self._start_llama_server(model, slot_count) as url, ThreadPoolExecutor(slot_count) as pool:

            def generate_answer(row: dict[str, Any]) -> str:
                settings = {"n_predict": MAX_NEW_TOKENS, "temperature": 0, "stop": STOP_SEQUENCES, "cache_prompt": True}
                body = json.dumps({"prompt": self._tokenizer.encode(row["prompt"]), **settings}).encode()
                with urlopen(Request(f"{url}/completion", body, {"content-type": "application/json"})) as reply:
                    return json.load(reply)["content"].strip()

            # Send `group[0]` first to populate the server's prompt cache.
            return time_call(
                lambda: [
                    text
                    for group in group_by_length(rows)
                    for text in (generate_answer(group[0]), *pool.map(generate_answer, group[1:]))
                ]
            )

    @contextmanager
    def _start_llama_server(self, model: Path, slot_count: int) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as port_socket:
            port = port_socket.getsockname()[1]
        is_cpu = self._bench.device == "cpu"
        options = {
            "-m": model,
            "--host": "127.0.0.1",
            "--port": port,
            "-np": slot_count,
            "-c": 6144 * slot_count,
            "-t": THREAD_COUNT,
        }
        # On a CPU its flash attention and its default 16-bit cache each double the time.
        options |= {"-ctk": "f32", "-ctv": "f32", "-fa": "off" if is_cpu else "on", "-ngl": 0 if is_cpu else 99}
        command = [
            f"{self._bench.llama_bin}/llama-server",
            *(str(argument) for option in options.items() for argument in option),
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                for _ in range(600):
                    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                        break
                    time.sleep(0.1)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()

    def _is_stop_token(self, last_tokens: list[int]) -> bool:
        return last_tokens == [self._tokenizer.eos_token_id] or any(
            stop_sequence in self._tokenizer.decode(last_tokens) for stop_sequence in STOP_SEQUENCES
        )

    def _decode_reply(self, tokens: list[int]) -> str:
        return truncate_at_stop(self._tokenizer.decode(tokens, skip_special_tokens=True), STOP_SEQUENCES)[0]
