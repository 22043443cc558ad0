"""Detect a response that states that the question is unanswerable."""

import re

_INFORMATION_NOUNS = (
    r"(?:information|info|mentions?|records?|data|details?|evidence|indication|references?|way to|idea"
    r"|memory|recollection|access|knowledge|(?:cap)?ability)"
)
_REFUSAL_STEMS = (
    r"(?:mention|specif|provid|stat(?:e|ing)|determin|answer|know|recall|remember|find|say|said|tell|told"
    r"|calculat|shar|discuss|confirm|contain|sure|certain|aware|clear|availab|possible|able|enough"
    r"|sufficient|access|record|identif|indicat|see|g[ia]ve|document|found)"
)
_REFUSAL = re.compile(
    rf"(?:\b(?:not|cannot|never|unable to|impossible to)|n't) "
    rf"(?:(?:\w{{2,14}}ly|been|be|yet|seem to|to|have) ){{0,2}}{_REFUSAL_STEMS}"
    rf"|(?:\b(?:no|not|without|lacks?|lacking|insufficient|none of)|n't) "
    rf"(?:[\w-]{{1,20}} ){{0,3}}{_INFORMATION_NOUNS}\b"
    r"|(?<!\ban )\b(?:unknown|unspecified|unclear|unanswerable|undetermined|insufficient|unsure|n/a)\b"
    r"|\b(?:no|nothing|none)\b[^.,\n]{0,60}\b(?:mentioned|provided|recorded|specified|stated|found)\b"
    r"|\"empty\b|^\W{0,3}empty\W{0,3}$|\bnot in (?:the|our|your|any) (?:chat|history|conversation|context|session|note)"
    r"|\b(?:need|provide|requires?) (?:more|some|additional|further) (?:information|details|context)"
)
# What follows "never mentioned" in a remark such as "you never mentioned changing it".
_REMARK_TOPIC = re.compile(r"\b(?:chang\w+|updat\w+|(?:an)?other\w*|different|else|again|further|since|still)\b")


def is_refusal(sentence: str) -> bool:
    return _REFUSAL.search(sentence) is not None


def remove_premises(sentence: str) -> str:
    return re.sub(r"\b(?:since|because|given that)\b[^,]{0,300},", "", sentence)


def refuses_question(sentence: str) -> bool:
    """Return whether `sentence` is a refusal, as opposed to a premise or a remark that nothing else is known."""
    sentence = remove_premises(sentence)
    refusal = _REFUSAL.search(sentence)
    return refusal is not None and not _REMARK_TOPIC.search(sentence, refusal.start())


def remove_refusal_clauses(sentence: str) -> str:
    """Return the non-refusal clauses of `sentence`: "I can't say, but it was X" becomes "it was X"."""
    if not is_refusal(sentence):
        return sentence
    clauses = re.split(r"\b(?:but|however|though|although)\b|[;(]|, (?=(?:you|it|it's|the|i|we|so|and) )", sentence)
    return ", ".join(clause for clause in clauses if not is_refusal(clause))
