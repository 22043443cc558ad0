"""Scripted stub backbones. `solve_question` parses only the prompt text, independently of the probe generators."""

import re
import time
import zlib
from datetime import date

from memspan import Backbone, Completion, Size, option
from memspan.probes.belongings import ADJECTIVES, NOUNS, OWNERS
from memspan.text.reference_tokenizer import WorldTokenizer

CANONICAL_WORDS = {synonym: canonical_word for canonical_word, synonym in (*NOUNS, *ADJECTIVES, *OWNERS)}
FACT_PATTERN = re.compile(
    r"[^.:?!\n]*(?:code (?:for|as)|is a dog|is a cat|years old|value of key|bought my|the label)[^.\n]*\."
)


def solve_question(history, question):
    """Return the correct answer to `question` if `history` contains it, and otherwise "unknown"."""

    def find_in_history(pattern):
        return re.findall(pattern, history)

    def match_question(pattern):
        return re.match(pattern, question)

    def find_codes(item):
        while linked_items := find_in_history(rf"My {item} has the same code as my ([^.]+)\."):
            item = linked_items[0]
        return find_in_history(rf"code for my {item} is (\d+)\.")

    answers = []
    if match := match_question(r"Is (.+) a (dog|cat)\?"):
        answers = [
            "yes" if species == match[2] else "no"
            for species in find_in_history(rf"(?:^|[.:?!] ){match[1]} is a (dog|cat)\.")
        ]
    elif match := match_question(r"How old is ([^?]+)\?"):
        answers = find_in_history(rf"(?:^|[.:?!] ){match[1]} is (\d+) years old\.")
    elif match := match_question(r"What is the code for my ([^?]+) now\?"):
        answers = find_in_history(rf"the code for my {match[1]} to (\d+)\.")[-1:]
    elif match := match_question(r"What (?:is|are all) the (?:four-digit )?codes? for my ([^?]+)\?"):
        answers = find_codes(match[1])
    elif match := match_question(r"Which digits unlock (?:that )?([^?]+)\?"):
        answers = find_codes(re.sub(r"\w+(?<!'s)", lambda word_match: CANONICAL_WORDS[word_match[0]], match[1]))
    elif match := match_question(r"What is the value of key (\w+)\?"):
        answers = find_in_history(rf"key {match[1]} is (\w+)\.")
    elif match := match_question(r"Did I buy my (.+) before my ([^?]+)\?"):
        purchase_dates = [
            date(*map(int, date_fields))
            for item in match.groups()
            for date_fields in set(find_in_history(rf"bought my {item} on (\d+)/(\d+)/(\d+)"))
        ]
        answers = ["yes" if purchase_dates[0] < purchase_dates[1] else "no"] if len(purchase_dates) == 2 else []
    elif match := match_question(r'.*which label does "[^"]* (\w+)" have'):
        answers = list(set(find_in_history(rf' {match[1]}" has the label (\w+)\.')))
    return ", ".join(answers) or "unknown"


class ScriptedBackbone(Backbone):
    window: Size | None = option(None, "window size in reference tokens")

    @property
    def max_window(self):
        return self.window

    @property
    def has_fixed_state(self):
        return self.window is None

    def count(self, text):
        return WorldTokenizer().count(text)

    def make_reply(self, prompt):
        raise NotImplementedError

    def generate(self, prompts):
        completions = []
        for prompt in prompts:
            required_tokens = self.count_required_tokens(prompt)
            if self.window and required_tokens > self.window:
                completions.append(Completion(status="overflow"))
                continue
            RECORDED_PROMPTS.append(prompt)
            completions.append(
                Completion(
                    self.make_reply(prompt),
                    prompt_tokens=required_tokens - prompt.max_tokens,
                    work_tokens=required_tokens,
                )
            )
        return completions


RECORDED_PROMPTS = []  # every prompt that a scripted model has answered


class PerfectBackbone(ScriptedBackbone):
    """Always answers correctly from its prompt, and copies every fact into its notes and summaries, newest first."""

    def make_reply(self, prompt):
        if "running summary" in prompt.text:
            summary_text, _, transcript = prompt.text.partition("New chats:")
            return (
                "\n".join(
                    f"fact: {fact.strip()}"
                    for fact in [*FACT_PATTERN.findall(transcript)[::-1], *FACT_PATTERN.findall(summary_text)]
                )
                or "(nothing yet)"
            )
        history, _, question = prompt.text.rpartition("Question: ")
        if "Do not answer yet" in question:
            return " ".join(fact.strip() for fact in FACT_PATTERN.findall(history)) or "empty"
        return solve_question(history, question)


class SlowBackbone(PerfectBackbone):
    def make_reply(self, prompt):
        time.sleep(0.004)
        return super().make_reply(prompt)


class PromptHashBackbone(ScriptedBackbone):
    """Replies with a hash of the prompt, so any change in the prompt changes the reply."""

    def make_reply(self, prompt):
        return f"print {zlib.crc32(self.render(prompt).encode()):08x}"


class ConstantBackbone(ScriptedBackbone):
    reply: str = option("yes", "the constant reply")

    def make_reply(self, prompt):
        return self.reply


PERFECT_MODEL, PROMPT_HASH_MODEL, CONSTANT_MODEL = (
    f"tests.scripted:{name}" for name in ("PerfectBackbone", "PromptHashBackbone", "ConstantBackbone")
)
