import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan.text.fitting import find_longest_fit
from memspan.text.reference_tokenizer import WorldTokenizer
from tests.tiny_models import generate_small_talk

TOKEN_COUNTERS = {
    "world": WorldTokenizer().count,
    "words": lambda text: len(text.split()),
    "rounded estimate": lambda text: -(-len(text) * 10 // 37),
}
SLICE_FUNCTIONS = {
    "start": lambda text, length: text[:length],
    "end": lambda text, length: text[len(text) - length :],
    "both ends": lambda text, length: text[: length // 2] + text[len(text) - (length - length // 2) :],
}
text_fragments = st.lists(
    st.sampled_from([" ".join(generate_small_talk(20)), "x" * 900, " " * 400, "日本🙂" * 50, "\n"]), max_size=9
)


@pytest.mark.parametrize("counter_name", TOKEN_COUNTERS)
@given(text_fragments.map("".join), st.sampled_from(list(SLICE_FUNCTIONS)), st.floats(0, 1.1))
def test_find_longest_fit_returns_maximal_slice_within_budget(counter_name, text, slice_name, budget_fraction):
    count_tokens, token_budget = TOKEN_COUNTERS[counter_name], int(budget_fraction * TOKEN_COUNTERS[counter_name](text))
    fitted_text = find_longest_fit(
        lambda length: SLICE_FUNCTIONS[slice_name](text, length), len(text), token_budget, count_tokens
    )
    assert fitted_text == SLICE_FUNCTIONS[slice_name](text, len(fitted_text))
    assert count_tokens(fitted_text) <= token_budget
    assert fitted_text == text or count_tokens(SLICE_FUNCTIONS[slice_name](text, len(fitted_text) + 1)) > token_budget


def test_find_longest_fit_avoids_retokenising_full_text():
    text, tokenised_lengths = " ".join(generate_small_talk(5000)), []

    def count_tokens(substring):
        tokenised_lengths.append(len(substring))
        return TOKEN_COUNTERS["world"](substring)

    find_longest_fit(lambda length: text[:length], len(text), TOKEN_COUNTERS["world"](text) - 100, count_tokens)
    assert sum(tokenised_lengths) < 6 * len(text)
