"""The prompt text between the history and the question, which the reader sees under every strategy."""

from collections.abc import Sequence


def format_instructions(instruction: str, examples: Sequence[str] = ()) -> str:
    """Worked `examples` contain their own documents, so they are delimited from the history."""
    paragraphs = [f"Worked example, with its own text:\n{example.strip()}" for example in examples]
    if examples:
        paragraphs.append("That ends the examples. What follows is about the documents that came before them.")
    if instruction:
        paragraphs.append(f"The task for the documents above: {instruction}")
    return "".join(f"{paragraph}\n\n" for paragraph in paragraphs)
