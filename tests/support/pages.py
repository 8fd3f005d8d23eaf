"""Reads the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page, languages=("", "sh", "bash")):
    """The arguments of each `harness` command on the page."""
    lines = "".join(blocks(page, *languages)).replace("\\\n", " ").replace("&&", "\n").splitlines()
    matches = (re.match(r"\s*(?:\./bootstrap )?(?:python -m )?harness\b(?!:)(.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]
