"""Unbounded sequences of unique names."""

from functools import cache
from string import ascii_lowercase

from memspan.probes.dice import Dice


def generate_random_name(dice: Dice, index: int, purpose: str = "name") -> str:
    """Return a name of five letters, or more once the five-letter names are exhausted."""
    letter_count = 5
    while index >= 26**letter_count:
        index -= 26**letter_count
        letter_count += 1
    name_index = dice.shuffled(purpose, index, 26**letter_count)
    return "".join([ascii_lowercase[name_index // 26**position % 26] for position in range(letter_count)]).capitalize()


@cache
def load_name_lists() -> tuple[list[str], list[str]]:
    """Return the first names and the surnames."""
    from faker.providers.person.en_US import Provider

    first_names = sorted(set(Provider.first_names))
    # The lists are disjoint; otherwise "Ann James is a dog" would contain "James is a dog".
    return first_names, sorted(set(Provider.last_names) - set(first_names))


def generate_common_name(dice: Dice, index: int) -> str:
    """Return a first name, with surnames appended once the first names are exhausted."""
    first_names, surnames = load_name_lists()
    surname_count = 0
    while index >= (combination_count := len(first_names) * len(surnames) ** surname_count):
        index -= combination_count
        surname_count += 1
    surnames_index, first_name_index = divmod(dice.shuffled("name", index, combination_count), len(first_names))
    surname_indices = (surnames_index // len(surnames) ** position % len(surnames) for position in range(surname_count))
    return " ".join([first_names[first_name_index], *(surnames[surname_index] for surname_index in surname_indices)])
