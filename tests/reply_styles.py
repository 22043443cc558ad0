"""A reader that always knows the answer, and gives it in many styles through three kinds of backbone."""

import re
import zlib

from memspan import Completion, Prompt, option
from memspan.backbones.chat_format import make_plain_format
from memspan.backbones.local.codec import Codec
from memspan.text.reference_tokenizer import WorldTokenizer, load_world_tokenizer
from tests.fake_server import make_completion
from tests.scripted import RECORDED_PROMPTS, PerfectBackbone

# {statement} is the cue followed by the answer. {rival} is a wrong value of the same form.
REPLY_STYLES = {
    "bare": " {answer}.",
    "restated": "{statement}.",
    "restated-bold": "{cue}:\n\n**{answer}**",
    "restated-ellipsis": "{cue}... {answer}.",
    "label": "**Answer:**\n\n{answer}",
    "heading": "## Answer\n\n`{answer}`",
    "preamble": "Sure! I went through our chats again. Here is what I found.\n\n{statement}.",
    "acknowledgement": " Gladly. {answer}.",
    "attribution": "You told me on 14 June 2019 that it is {answer}.",
    "steps": "1. Search the history.\n2. One candidate is {rival}, but it does not fit.\n\nFinal answer: {answer}",
    "long-steps": "Let me think. " + "I compare each line with the question. " * 40 + "\n\nSo {statement}.",
    "think": "<think>\nPerhaps {rival}. No.\n</think>\n\n{statement}.",
    "thinking": "<thinking>Perhaps {rival}.</thinking>\n{answer}",
    "remark": " {answer} (you never mentioned changing it).",
    "follow-up": "{statement}. Do not confuse it with {rival}. Anything else?",
}
_END_TOKEN = 0


def make_styled_reply(prompt, style):
    """`style` "mixed" selects a style by the text of the prompt."""
    answer = PerfectBackbone().make_reply(Prompt(prompt.text))
    if "running summary" in prompt.text or "Do not answer yet" in prompt.text:
        return answer
    if style == "mixed":
        style = list(REPLY_STYLES)[zlib.crc32(prompt.text.encode()) % len(REPLY_STYLES)]
    answer = ", ".join(dict.fromkeys(answer.split(", ")))  # notes repeat the facts
    rival = {"yes": "no", "no": "yes"}.get(answer, "1" * len(answer.split(", ")[0]))
    cue = prompt.cue or "The answer is"
    return REPLY_STYLES[style].format(answer=answer, rival=rival, cue=cue, statement=f"{cue} {answer}")


def truncate_reply(reply, max_tokens):
    """Return the text within `max_tokens`, and the finish reason."""
    text = WorldTokenizer().head(reply, max_tokens)
    return text, "stop" if text == reply else "length"


class PlugInReader(PerfectBackbone):
    """Honours `max_tokens` and `stop`, and returns nothing but text."""

    style: str = option("mixed", "a key of REPLY_STYLES")

    def make_reply(self, prompt):
        reply = truncate_reply(make_styled_reply(prompt, self.style), prompt.max_tokens)[0]
        return re.split("|".join(map(re.escape, prompt.stop)), reply)[0] if prompt.stop else reply


class CodecReader(PerfectBackbone):
    """Emits its reply token by token through the codec of local models."""

    style: str = option("mixed", "a key of REPLY_STYLES")

    def generate(self, prompts):
        RECORDED_PROMPTS.extend(prompts)
        return [self._decode_reply(prompt) for prompt in prompts]

    def _decode_reply(self, prompt):
        if self.window and self.count_required_tokens(prompt) > self.window:
            return Completion(status="overflow")
        tokenizer = load_world_tokenizer()
        codec = Codec(tokenizer.encode, tokenizer.decode, make_plain_format(), (), frozenset([_END_TOKEN]))
        tokens = [*codec.encode(make_styled_reply(prompt, self.style)), _END_TOKEN][: prompt.max_tokens]
        token_counts = range(1, len(tokens) if prompt.stop else 0)
        token_count = next((count for count in token_counts if codec.has_stopped(prompt, tokens[:count])), None)
        return codec.make_completion(prompt, tokens[:token_count])


def make_server_response(body, make_reply):
    """Return a response whose content is `make_reply(prompt)`, within the request's token limit."""
    content = body["messages"][0]["content"]
    text, _, cue = content.partition("\nReply briefly, by completing this: ")
    reply, finish_reason = truncate_reply(make_reply(Prompt(text, cue)), body["max_tokens"])
    return 200, make_completion(reply, WorldTokenizer().count(content) + 8, finish_reason)


PLUG_IN_READER, CODEC_READER = "tests.reply_styles:PlugInReader", "tests.reply_styles:CodecReader"
