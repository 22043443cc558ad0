"""Selects the figures' fonts, and escapes the characters that none of them has."""

import logging
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

from memspan.files import write_atomically

_PRIMARY_FAMILY = "DejaVu Sans"  # distributed with matplotlib
_SUBSET_FAMILY = "Memspan Sans"
_SUBSET_CHARACTERS = "".join(map(chr, range(0x20, 0x7F))) + "·≤≥…\N{MINUS SIGN}"
_CJK_FAMILIES = (
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Arial Unicode MS", "PingFang SC", "Hiragino Sans"),
    *("WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback", "IPAGothic", "NanumGothic"),
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans SC", "Source Han Sans SC"),
)


@cache
def get_font_families() -> tuple[str, ...]:
    """Return the installed families in fallback order."""
    logging.getLogger("matplotlib.font_manager").addFilter(_is_relevant_record)
    installed_families = {font.name for font in fontManager.ttflist}
    for weight in ("normal", "bold"):
        fontManager.addfont(_build_subset_font(weight))
    return _SUBSET_FAMILY, _PRIMARY_FAMILY, *(family for family in _CJK_FAMILIES if family in installed_families)


def _build_subset_font(weight: str) -> Path:
    """Return a cached copy of the primary font with only common characters, which a PDF embeds ten times faster."""
    path = Path(matplotlib.get_cachedir(), f"memspan-sans-{weight}-{matplotlib.__version__}.ttf")
    if not path.exists():
        from fontTools import subset

        options = subset.Options(layout_features=["kern"], hinting=False, glyph_names=True, notdef_outline=True)
        options.drop_tables += ["FFTM", "MATH", "GSUB"]
        font = subset.load_font(findfont(FontProperties(family=[_PRIMARY_FAMILY], weight=weight)), options)
        subsetter = subset.Subsetter(options)
        subsetter.populate(text=_SUBSET_CHARACTERS)
        subsetter.subset(font)
        style = "Bold" if weight == "bold" else "Regular"
        names = {1: _SUBSET_FAMILY, 2: style, 4: f"{_SUBSET_FAMILY} {style}", 6: f"MemspanSans-{style}"}  # by name ID
        for record in font["name"].names:
            record.string = names.get(record.nameID, record.string)
        with write_atomically(path) as temporary_path:
            font.save(temporary_path)
        font.close()
    return path


def _is_relevant_record(record: logging.LogRecord) -> bool:
    """Most fallback families have one weight, and matplotlib logs a warning when it substitutes that for bold."""
    message = record.getMessage()
    return not ("Failed to find font weight" in message and any(family in message for family in _CJK_FAMILIES))


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that has no glyph with its Python escape, so that distinct labels stay distinct."""
    return "".join(
        character if character.isspace() or _has_glyph(character) else ascii(character)[1:-1] for character in text
    )


@cache
def _has_glyph(character: str) -> bool:
    return any(
        get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(character))
        for family in get_font_families()
    )
