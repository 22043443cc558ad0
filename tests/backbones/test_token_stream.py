"""Incremental tokenisation produces the same token ids as tokenising the full text."""

import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from memspan.backbones.base import Prompt
from memspan.backbones.chat_format import build_alternation_pattern, make_plain_format, make_token_escaper
from memspan.backbones.local.backbone import LocalBackbone
from memspan.backbones.local.codec import Codec
from memspan.errors import CallFailed
from memspan.text.greedy import load_world_tokenizer
from memspan.text.token_stream import TokenStream
from tests.tiny_models import generate_small_talk

CHINESE_TEXT = "我的狗叫小白它喜欢在花园里跑步我们昨天去了北京"
CORPUS = [*generate_small_talk(200), CHINESE_TEXT, "1" * 40, "1234567890" * 4, " " * 70, "\n" * 9, "a" * 33, "é"] * 3
TOKENIZER_KINDS = ["byte-level", "digits from the right", "sentencepiece", "unigram", "world"]


@cache
def build_encoder(kind):
    if kind == "world":
        return load_world_tokenizer().encode
    options = {"vocab_size": 700, "show_progress": False}
    tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
    tokenizer.normalizer = normalizers.NFC()
    if kind == "unigram":
        tokenizer.model = models.Unigram()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(**options, unk_token="<unk>", special_tokens=["<unk>"])
    elif kind == "sentencepiece":  # prepends a space, and merges across word boundaries
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        digit_pattern = r"\d{1,3}" if kind == "byte-level" else r"\d{1,3}(?=(?:\d{3})*(?!\d))"
        word_pattern = Regex(
            rf"[^\r\n\p{{L}}\d]?\p{{L}}+|{digit_pattern}| ?[^\s\p{{L}}\d]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        pre_tokenizer_steps = [
            pre_tokenizers.Split(word_pattern, "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(pre_tokenizer_steps)
        trainer = trainers.BpeTrainer(**options, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(CORPUS, trainer)
    return lambda text: tokenizer.encode(text).ids


def split_into_chunks(text, chunk_sizes):
    start = 0
    while start < len(text):
        yield text[start : (start := start + next(chunk_sizes))]


repeated_strings = st.builds(
    lambda unit, repeat_count: unit * repeat_count,
    st.sampled_from(["1", "90", " ", "\n", " \n", "a", CHINESE_TEXT[:5], "e\u0301", "🐕"]),
    st.integers(1, 200),
)
texts = st.lists(
    st.sampled_from(generate_small_talk(40)) | repeated_strings | st.text(max_size=12), min_size=4, max_size=16
).map("".join)


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@settings(max_examples=40)
@given(text=texts, max_chunk_size=st.sampled_from([9, 60, 700]), seed=st.integers(0, 99))
def test_incremental_tokenisation_matches_full_tokenisation(kind, text, max_chunk_size, seed):
    rng, encode = random.Random(seed), build_encoder(kind)
    stream, token_ids = TokenStream(encode), []
    for chunk in split_into_chunks(text, iter(lambda: rng.randint(1, max_chunk_size), None)):
        token_ids += stream.push_text(chunk)
    assert token_ids + stream.peek_tokens("7 end") == encode(text + "7 end")


WHITESPACE_FREE_GENERATORS = {
    "chinese": lambda size: "".join(random.Random(0).choices(CHINESE_TEXT, k=size)),
    "digits": lambda size: "".join(random.Random(0).choices("0123456789", k=size)),
    "one letter": lambda size: "a" * size,
    "markers": lambda size: "<|end|>" * (size // 7),
}


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "world"])
@pytest.mark.parametrize("text_kind", WHITESPACE_FREE_GENERATORS)
def test_text_without_whitespace_requires_bounded_work_per_chunk(kind, text_kind, monkeypatch):
    """The input length of the tokenizer and the escaper is bounded independently of the text length."""
    input_lengths = []

    def record_input_lengths(function):
        return lambda text: (input_lengths.append(len(text)), function(text))[1]

    chat_format = make_plain_format(record_input_lengths(make_token_escaper(build_alternation_pattern(["<|end|>"]))))
    backbone, text = LocalBackbone(), WHITESPACE_FREE_GENERATORS[text_kind](60_000)
    backbone.codec = Codec(record_input_lengths(build_encoder(kind)), str, chat_format, (), frozenset())
    monkeypatch.setattr(LocalBackbone, "max_window", 1)  # so that no engine is needed
    context = backbone.open()
    for chunk in split_into_chunks(text, iter(lambda: 3001, None)):
        context.extend(chunk)
        context.get_usage()
    [completion] = context.generate([Prompt("?")])
    assert max(input_lengths) < 24_000
    assert completion.prompt_tokens == len(backbone.codec.encode_prompt(Prompt(text + "?")))


@pytest.mark.parametrize("kind", ["byte-level", "world"])
def test_long_whitespace_sequence_keeps_buffer_bounded(kind):
    encode, text = build_encoder(kind), "x" + " " * 50_000 + "y"
    stream = TokenStream(encode)
    token_ids = [
        token for chunk in split_into_chunks(text, iter(lambda: 4999, None)) for token in stream.push_text(chunk)
    ]
    assert token_ids + stream.peek_tokens("") == encode(text)
    assert len(stream.tail) < 24_000


def test_change_to_emitted_tokens_raises_call_failed():
    stream = TokenStream(lambda text: [len(text)] * len(text))
    stream.push_text("word " * 20)
    with pytest.raises(CallFailed, match="cannot stream"):
        stream.push_text("more")
