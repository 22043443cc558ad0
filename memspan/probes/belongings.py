"""An unbounded sequence of unique noun phrases, the subjects of facts: "red safe", then "mother's red safe", and so on.

Every word has a synonym, so a question can refer to a subject without sharing a word with the fact.
"""

from memspan.probes.dice import Dice


def _parse_synonym_pairs(text: str) -> list[list[str]]:
    return [pair.split("/") for pair in text.split()]


NOUNS = _parse_synonym_pairs("""
    safe/strongbox bicycle/bike phone/mobile laptop/notebook suitcase/valise car/automobile
    shed/outbuilding cupboard/cabinet wardrobe/closet diary/journal trunk/chest truck/lorry
    cellar/basement attic/loft elevator/lift television/telly boat/dinghy backpack/rucksack
    wallet/billfold fridge/refrigerator apartment/flat trailer/caravan motorcycle/motorbike desk/bureau
    alarm/siren mailbox/letterbox cabin/hut shop/store gate/barrier watch/timepiece camera/camcorder
    piano/keyboard
""")
ADJECTIVES = _parse_synonym_pairs("""
    red/crimson blue/azure green/emerald black/ebony white/ivory purple/violet yellow/lemon grey/ashen
    big/large small/little old/aged new/recent cheap/inexpensive costly/pricey heavy/weighty
    shiny/glossy dirty/grimy clean/spotless noisy/loud quiet/silent broken/damaged ugly/hideous
    pretty/lovely strange/odd spare/extra hidden/concealed rented/leased rusty/corroded damp/moist
    sturdy/robust narrow/slim plain/simple
""")
OWNERS = _parse_synonym_pairs("""
    mother/mum father/dad grandmother/granny grandfather/grandpa doctor/physician lawyer/attorney
    teacher/tutor colleague/coworker
""")
CODE_PATTERN = r"\d{3,}"
CODES = 9000


def get_noun_index(index: int) -> int:
    """Return the index of the noun in phrase `index`, before shuffling. Equal results mean equal nouns."""
    return index % len(NOUNS)


def belonging(dice: Dice, index: int, *, synonyms: bool = False) -> str:
    """Return phrase `index`. A noun repeats only after all have been used, which delays similar phrases."""
    noun_cycle, noun_index = divmod(index, len(NOUNS))
    owner_sequence_index, adjective_index = divmod(noun_cycle, len(ADJECTIVES))
    noun_pair = NOUNS[dice.shuffled("noun", noun_index, len(NOUNS))]
    adjective_pair = ADJECTIVES[dice.shuffled(f"adjective {noun_index}", adjective_index, len(ADJECTIVES))]
    owner_prefix = ""
    while owner_sequence_index:
        owner_sequence_index, owner_index = divmod(owner_sequence_index - 1, len(OWNERS))
        owner_prefix += f"{OWNERS[owner_index][synonyms]}'s "
    return f"{owner_prefix}{adjective_pair[synonyms]} {noun_pair[synonyms]}"


def code(dice: Dice, index: int) -> str:
    """Return a four-digit code that is unique among any `CODES` consecutive indices."""
    return str(1000 + dice.shuffled("code", index % CODES, CODES))
