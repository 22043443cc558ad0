from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan import InputError, TextMemory, option
from memspan.specs import Builder, parse_size
from memspan.specs.option_lists import expand_option_lists
from memspan.specs.size_lists import split_sizes
from memspan.sweep.config import load_sweep
from memspan.sweep.plan import make_plan


def expand_strategy(text):
    return expand_option_lists(Builder(), "strategy", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("truncate,window=256,512,1k", [f"truncate,window={size}" for size in ("256", "512", "1k")]),
        ("truncate,window=256..1k", [f"truncate,window={size}" for size in ("256", "512", "1k")]),
        ("truncate, window = 1k .. 3k, 8k", [f"truncate,window={size}" for size in ("1k", "2k", "3k", "8k")]),
        ("truncate,window=1k,1k", ["truncate,window=1k"]),
        ("rag,k=1,3,items=turn,round", [f"rag,k={k},items={name}" for k, name in product((1, 3), ("turn", "round"))]),
        ("rag,user_only=true,false", ["rag,user_only=true", "rag,user_only=false"]),
        ("kv-cache,bits=8,4", ["kv-cache,bits=8", "kv-cache,bits=4"]),
        ("rag,retriever=bm25,dense:a/b", ["rag,retriever=bm25", "rag,retriever=dense:a/b"]),
        (
            "kv-cache,policy=window,[knorm,interval=32,64]",
            ["kv-cache,policy=window", *(f"kv-cache,policy=[knorm,interval={size}]" for size in (32, 64))],
        ),
        ("combine,first=none,second=[rag,k=1,2]", [f"combine,first=none,second=[rag,k={k}]" for k in (1, 2)]),
        ("rag,retriever=[hybrid,feedback=0.5,1]", [f"rag,retriever=[hybrid,feedback={value}]" for value in (0.5, 1)]),
    ],
)
def test_lists_expand_to_every_combination(text, expected):
    assert expand_strategy(text) == expected


@pytest.mark.parametrize(
    "text",
    ["needle,filler=chat,logs.txt", "needle,filler=../a..b.txt", "agent-loop,goal=Count 1,2,3", "needle, age=1k"],
)
def test_text_with_commas_is_not_a_list(text):
    assert expand_option_lists(Builder(), "task", text) == [text]


@pytest.mark.parametrize(
    ("role", "text", "message"),
    [
        ("strategy", "truncate,window=65,536", "for one size write 65536"),
        ("strategy", "truncate,window=4k..1k", "smaller bound"),
        ("strategy", "truncate,window=1k..", "is not a size"),
        ("strategy", "rag,retriever=[hybrid,feedback=0,6]", "write 0.6, or '0, 6'"),
        ("model", "none,price_in=2,50", "takes one value"),
        ("strategy", "rag,k=1..1g,budget=1..1g,note_tokens=1..1g", "29,791 combinations"),
    ],
)
def test_an_ambiguous_or_oversized_list_is_refused(role, text, message):
    with pytest.raises(InputError, match=message):
        expand_option_lists(Builder(), role, text)


@given(st.integers(1, 1 << 20), st.integers(0, 1 << 30))
def test_a_range_doubles_and_includes_both_bounds(start, extent):
    end = start + extent
    expected = sorted({start << shift for shift in range(32) if start << shift < end} | {end})
    assert list(map(parse_size, split_sizes(f"{start}..{end}"))) == expected


def test_lists_count_against_the_arm_limit():
    strategy = "rag,k=1..1m,budget=32..32m"
    with pytest.raises(InputError, match="the limit is 10,000"):
        make_plan(load_sweep(None, {"task": "needle,every=8..1g", "strategy": strategy, "model": "none"}))


def test_a_label_is_no_part_of_the_key_or_the_spec():
    labelled, plain = (Builder().build("strategy", text) for text in ("rag,LABEL=[RAG, k=3],k=3", "rag,k=3"))
    assert (labelled.key, labelled.label, labelled.custom_name) == (plain.key, "rag,k=3", "RAG, k=3")


def test_one_part_cannot_have_two_labels():
    builder = Builder()
    builder.build("strategy", "full,label=A")
    with pytest.raises(InputError, match="two labels: 'A' and 'B'"):
        builder.build("strategy", "full,label=B")


class LabelledMemory(TextMemory):
    label: str = option("", "an option of its own")


def test_a_plug_ins_own_label_option_keeps_its_meaning():
    first, second = (Builder().build("strategy", f"{__name__}:LabelledMemory,label={name}") for name in "ab")
    assert (first.label, first.custom_name, first.key == second.key) == ("a", None, False)
