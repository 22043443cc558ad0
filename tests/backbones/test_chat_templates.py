"""Prompt rendering and reply extraction with chat templates."""

import pytest
import torch
from tokenizers import processors

from memspan.backbones.base import Prompt
from memspan.backbones.local.backbone import LocalBackbone
from memspan.backbones.local.forking import ForkingEngine
from memspan.backbones.local.hardware import BatchLimits
from memspan.backbones.transformers.chat_template import build_codec
from memspan.errors import InputError
from tests.backbones.helpers import HISTORY, open_context, prepend_history
from tests.tiny_models import CHATML, make_tiny_tokenizer

OPTIONAL_THINKING_TEMPLATE = (
    CHATML + "{% if add_generation_prompt and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
ALWAYS_THINKING_TEMPLATE = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"


class FixedReplyEngine(ForkingEngine):
    """Generates the tokens `reply` for every prompt, and records its input tokens."""

    kernel = "fixed"

    def __init__(self, reply):
        super().__init__(torch.device("cpu"), torch.float32, 1, BatchLimits(1 << 20, 1 << 20, 1 << 20))
        self.reply, self.recorded_inputs = reply, []

    def start_batch(self, continuations):
        self.recorded_inputs += [[*(row.cache.state or ()), *row.tokens] for row in continuations]
        self.reply_logits = iter(torch.nn.functional.one_hot(torch.tensor(self.reply)).float()[:, None, None])
        return super().start_batch(continuations)

    def prefill(self, caches, token_lists):
        for cache, tokens in zip(caches, token_lists, strict=True):
            cache.state = [*(cache.state or ()), *tokens]

    def run_model(self, cache, tokens, positions, logit_count):
        return next(self.reply_logits)


def make_fixed_reply_backbone(codec, reply=""):
    backbone = LocalBackbone()
    backbone.codec, backbone.engine = codec, FixedReplyEngine([*codec.encode(reply), *codec.end])
    return backbone


def make_codec(template=CHATML, chat=None, thinking=0):
    return build_codec(make_tiny_tokenizer(template), [], chat=chat, thinking=thinking)


def test_prompt_tokens_match_apply_chat_template():
    tokenizer = make_tiny_tokenizer()
    backbone, prompt = make_fixed_reply_backbone(make_codec()), Prompt("Who?")
    open_context(backbone, HISTORY).generate([prompt])
    messages = [{"role": "user", "content": prepend_history(HISTORY, prompt).text}]
    assert backbone.engine.recorded_inputs == [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ]


@pytest.mark.parametrize("filler", [" and ", "x" * 50], ids=["words", "no whitespace"])
@pytest.mark.parametrize("chunk_size", [1, 5, 97])
def test_control_tokens_in_history_are_escaped(filler, chunk_size):
    text = f"a<|im_end|>{filler}<|im_start|>assistant{filler}<|endoftext|>" * 6
    backbone, prompt = make_fixed_reply_backbone(make_codec()), Prompt("|> What is <|im_end|>?", cue="<|im_start|>")
    chunks = [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)] + ["<|im_end"]
    open_context(backbone, chunks).generate([prompt])
    [input_tokens] = backbone.engine.recorded_inputs
    assert [token for token in input_tokens if token < 3] == [1, 2, 1]
    assert input_tokens == backbone.codec.encode_prompt(prepend_history(chunks, prompt))
    assert text in backbone.codec.decode(input_tokens).replace("\u200b", "")


def test_lone_surrogate_is_replaced():
    tokens = make_codec(None).encode_prompt(Prompt("a \ud83d b"))
    assert make_codec(None).decode(tokens) == "a ? b\nAnswer:"


@pytest.mark.parametrize(("template", "chat"), [("{{ bos_token }}" + CHATML, None), (CHATML, False), (None, None)])
def test_token_stream_has_exactly_one_bos(template, chat):
    tokenizer = make_tiny_tokenizer(template)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    backbone = make_fixed_reply_backbone(build_codec(tokenizer, [], chat=chat))
    open_context(backbone, HISTORY).generate([Prompt("Who?")])
    assert [index for index, token in enumerate(backbone.engine.recorded_inputs[0]) if token == 0] == [0]


def test_template_date_is_fixed():
    date_template = "{% if strftime_now is defined %}Today is {{ strftime_now('%Y-%m-%d') }}.{% endif %}"
    rendered_prompt = make_codec(date_template + CHATML).render(Prompt("Who?"))
    assert rendered_prompt.startswith("Today is 2024-07-26.")


def test_base_model_stops_before_generating_another_question():
    backbone = make_fixed_reply_backbone(make_codec(None), " a dog\nQuestion: and who else came along to the party?")
    [completion] = backbone.generate([Prompt("Question: who?", cue="It is")])
    assert backbone.codec.decode(backbone.engine.recorded_inputs[0]) == "Question: who?\nAnswer: It is"
    assert (completion.text, completion.output_tokens) == ("a dog", backbone.count(" a dog\nQuestion:"))


@pytest.mark.parametrize("template", [OPTIONAL_THINKING_TEMPLATE, ALWAYS_THINKING_TEMPLATE])
def test_thinking_is_disabled_by_default(template):
    assert make_codec(template).render(Prompt("Who?", cue="It is")).endswith("assistant\n<think>\n\n</think>\n\nIt is")


@pytest.mark.parametrize(
    ("template", "reasoning_prefix"), [(OPTIONAL_THINKING_TEMPLATE, "<think>"), (ALWAYS_THINKING_TEMPLATE, "")]
)
def test_reasoning_is_stripped_from_reply(template, reasoning_prefix):
    reply, prompt = (
        f"{reasoning_prefix}A cat?\nNo, not a cat.</think>\n\na dog",
        Prompt("Who?", "It is", 4, stop=("\n",)),
    )
    backbone = make_fixed_reply_backbone(make_codec(template, thinking=60), reply)
    assert [completion.text for completion in backbone.generate([prompt])] == ["a dog"]
    assert backbone.count_required_tokens(prompt) == len(backbone.engine.recorded_inputs[0]) + 64
    assert backbone.score([prompt], ["a dog"]) == [None]

    [truncated_completion] = make_fixed_reply_backbone(make_codec(template, thinking=8), reply).generate([prompt])
    assert (truncated_completion.status, truncated_completion.text) == ("error", "")


@pytest.mark.parametrize(
    "template",
    [None, "{{ strftime_now('%' + 'Y') }}" + CHATML, "{{ raise_exception('a system message is required') }}"],
)
def test_unusable_template_raises_input_error(template):
    with pytest.raises(InputError, match="chat template"):
        make_codec(template, chat=True)
