"""Finds an installed font for the characters that matplotlib's own lacks, such as Chinese ones."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_USUAL_FAMILY = "DejaVu Sans"


def choose_fonts(figure: Figure) -> str:
    """Gives each text a font that has its characters. Returns those that no font has."""
    usual = font_manager.get_font(font_manager.findfont(_USUAL_FAMILY)).get_charmap()
    missing = ""
    for text in figure.findobj(Text):
        rare = [letter for letter in text.get_text() if letter.isprintable() and ord(letter) not in usual]
        families = {letter: _family_with(letter) for letter in rare}
        missing += "".join(letter for letter, family in families.items() if family is None)
        if any(families.values()):
            text.set_fontfamily([_USUAL_FAMILY, *dict.fromkeys(filter(None, families.values()))])
    return "".join(dict.fromkeys(missing))


@cache
def _family_with(letter: str) -> str | None:
    for path in _installed():
        with suppress(RuntimeError, OSError, NotImplementedError):  # a font that matplotlib cannot draw with
            font = font_manager.get_font(path)
            if font.get_char_index(ord(letter)) and "lastresort" not in font.family_name.lower().replace(" ", ""):
                font_manager.fontManager.addfont(path)  # its cache may be older than the font
                return font.family_name
    return None


@cache
def _installed() -> list[str]:
    """Upright sans-serif fonts first."""

    def place(path: str) -> tuple[bool, bool, str]:
        name = path.lower()
        return "serif" in name, any(word in name for word in ("bold", "italic", "light", "thin", "black")), name

    return sorted(font_manager.findSystemFonts(), key=place)
