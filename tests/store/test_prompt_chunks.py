import random
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from memspan.store import RunReader
from memspan.store.writing import RunWriter
from tests.store.test_reading import add_rows, read_prompts

fragments = st.sampled_from(["\n", "\r\n", "\r", "\0", "é", "\u2028", "a", "long" * 1100, "\0長" * 1100 + "\n"])


@given(st.lists(st.none() | st.lists(fragments).map("".join), max_size=4))
def test_prompts_read_back_exactly(tmp_path_factory, prompts):
    directory = tmp_path_factory.mktemp("run")
    with RunWriter(directory) as store:
        add_rows(store, prompts)
    assert read_prompts(directory) == prompts


def test_a_history_is_stored_once_at_any_offset_and_read_one_prompt_at_a_time(tmp_path):
    generator = random.Random(0)
    history = "".join(f"user: {generator.randbytes(generator.randrange(20, 200)).hex()}\n" for _ in range(2000))
    prompts = [f"Question {index}\n{history[index * 37 :]}Answer {index}:" for index in range(40)]
    with RunWriter(tmp_path) as store:
        add_rows(store, prompts)
    assert (tmp_path / "run.sqlite").stat().st_size < 3 * len(history)
    tracemalloc.start()
    with RunReader(tmp_path) as store:
        are_equal = [row["prompt"] == prompt for row, prompt in zip(store.rows(), prompts, strict=True)]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (all(are_equal), peak_bytes < 5 * len(history)) == (True, True)
