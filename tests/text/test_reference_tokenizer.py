from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan import Session, Turn, render
from memspan.specs import Builder
from memspan.text.reference_tokenizer import WorldTokenizer
from memspan.text.transcript import split_session

world_tokenizer = WorldTokenizer()
text_strategy = st.lists(
    st.sampled_from([" the", "cat", ". ", "\n", "123", "é", "日本", "🙂", "    ", "\u2028"]), max_size=60
).map("".join)


@given(text_strategy, st.integers(0, 40))
def test_head_and_tail_respect_max_tokens(text, max_tokens):
    head, tail = world_tokenizer.head(text, max_tokens), world_tokenizer.tail(text, max_tokens)
    assert text.startswith(head)
    assert text.endswith(tail)
    assert max(world_tokenizer.count(head), world_tokenizer.count(tail)) <= max_tokens
    assert not text.isascii() or world_tokenizer.count(tail) == min(max_tokens, world_tokenizer.count(text))


@given(text_strategy, st.integers(4, 20))
def test_split_is_lossless(text, max_tokens):
    chunks = world_tokenizer.split(text, max_tokens)
    assert "".join(chunks) == text
    assert all(0 < world_tokenizer.count(chunk) <= max_tokens + 4 for chunk in chunks)


@given(st.lists(text_strategy, min_size=1, max_size=4))
def test_split_session_preserves_date_and_text(turn_texts):
    session = Session("0", datetime(2023, 5, 1), tuple(Turn("user", text) for text in turn_texts))
    chunks = split_session(session, world_tokenizer, 48)
    assert "".join(turn.text for chunk in chunks for turn in chunk.turns) == "".join(turn_texts)
    assert all(chunk.date == session.date and world_tokenizer.count(render(chunk)) <= 52 for chunk in chunks)


def test_hub_tokenizer_determines_history_lengths(run_sweep, tiny_llama):
    from transformers import AutoTokenizer

    text = "Counted in other tokens <|im_end|> 日本"
    expected_ids = AutoTokenizer.from_pretrained(tiny_llama)(text, split_special_tokens=True).input_ids
    assert Builder().build_and_prepare("tokenizer", f"hf:{tiny_llama}").count(text) == len(expected_ids)
    settings = {"task": "needle", "strategy": "full", "model": "none", "lengths": "2k", "streams": 1}
    hub_row, world_row = run_sweep(**settings, tokenizer=f"hf:{tiny_llama}")[0], run_sweep(**settings)[0]
    assert hub_row["history_tokens"] == pytest.approx(2048, abs=64)
    assert hub_row["prompt_tokens"] < 0.9 * world_row["prompt_tokens"]
