"""Chat templates that put the reply in a channel, as gpt-oss's does."""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from memspan import Prompt
from memspan.backbones.transformers.chat_template import build_codec

CHANNEL_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}"
    "{% if message.role == 'assistant' %}<|channel|>final<|message|>{{ message.content }}<|return|>"
    "{% else %}<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
PROMPT = Prompt("Which code?", "It is", stop=(".",))


@pytest.fixture
def tokenizer():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"], special_tokens=True)
    tokenizer.chat_template = CHANNEL_TEMPLATE
    return tokenizer


def test_the_cue_starts_the_final_channel(tokenizer):
    assert build_codec(tokenizer, [], chat=None).render(PROMPT) == (
        "<|start|>user<|message|>Which code?<|end|><|start|>assistant<|channel|>final<|message|>It is"
    )


def test_the_analysis_channel_is_not_part_of_the_reply(tokenizer):
    chat = build_codec(tokenizer, [], chat=None, thinking=64).chat
    analysis = "<|channel|>analysis<|message|>Maybe 1111."
    final = "<|end|><|start|>assistant<|channel|>final<|message|>2222"
    assert chat.tail.endswith("assistant")
    assert [chat.extract_reply(text, PROMPT)[0] for text in (analysis, analysis + final)] == [None, "2222"]
