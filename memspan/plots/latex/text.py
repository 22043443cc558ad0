"""Escapes text for LaTeX, and estimates its width."""

import re
import unicodedata

_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"≥": r"$\geq$", "≤": r"$\leq$", "∞": r"$\infty$", "·": r"$\cdot$", "…": r"\ldots{}", "±": r"$\pm$"}
    | {"\N{MULTIPLICATION SIGN}": r"$\times$", "§": r"$\mathsection$"}
    | {"\N{ASTERISK OPERATOR}": "$^*$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "°": r"$^\circ$"}
    | {
        "\N{EN DASH}": r"\textendash{}",
        "\N{EM DASH}": r"\textemdash{}",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{NO-BREAK SPACE}": "~",
    }
    | {
        unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}"): f"$\\{name}$"
        for name in ("alpha", "beta", "gamma", "delta", "epsilon", "eta", "theta", "lambda", "mu", "sigma", "tau")
    }
)
_LATIN_LETTER_PATTERN = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]|[ßæÆøØœŒłŁ]")
# Upper bounds in Computer Modern at 8 points. Any other character counts as `_DEFAULT_WIDTH`.
_WIDTHS = {
    character: width
    for characters, width in (
        ("il.,:;![]|'", 2.4),
        ("fj \N{NO-BREAK SPACE}-·", 2.9),
        ("rst()I", 3.4),
        ("cez", 3.8),
        ("0123456789ago$/*†‡°\N{ASTERISK OPERATOR}", 4.25),
        ("bdhknpquvxyS", 4.75),
        ("BEFJLPTZw", 6.2),
        ("ACDGHKNOQRUVXY=+<>≤≥", 6.7),
        ("m%#", 7.1),
    )
    for character in characters
}
_DEFAULT_WIDTH = 8.8


def escape_latex(text: str) -> str:
    return "".join(map(_escape_character, re.sub(r"[^\S\xa0]+", " ", text))).replace("--", "-{}-")


def estimate_text_width(text: str) -> float:
    """Return an upper bound in points, at a font size of 8 points."""
    return sum(
        _WIDTHS.get(character, _DEFAULT_WIDTH)
        if _is_supported(character)
        else estimate_text_width(_format_code(character))
        for character in text
    )


def _escape_character(character: str) -> str:
    if _is_supported(character):
        return _ESCAPES.get(character, character)
    if not character.isprintable():
        return _format_code(character)
    # XeLaTeX and LuaLaTeX define \Umathchar and accept any character. pdfLaTeX would stop with an error.
    return rf"\ifdefined\Umathchar {character}\else {_format_code(character)}\fi{{}}"


def _is_supported(character: str) -> bool:
    """Whether pdfLaTeX can typeset `character` without a package."""
    if " " <= character <= "~" or character in _ESCAPES:
        return True
    return character < "\u0180" and bool(_LATIN_LETTER_PATTERN.fullmatch(unicodedata.normalize("NFD", character)))


def _format_code(character: str) -> str:
    return f"U+{ord(character):04X}"
