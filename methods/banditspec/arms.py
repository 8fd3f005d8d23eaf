"""An arm is a drafter and a draft length. Users write `none`, `suffix`, `suffix:4` or `suffix:1-4`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from harness.core.errors import UserError, require, require_choice

DRAFTERS = ("lookup", "suffix", "corpus", "model", "eagle")
LONGEST_DRAFT = 64
_SPELLING = re.compile(r"(\w+)(?::([0-9]{1,9})(?:-([0-9]{1,9}))?)?")


class Arm(NamedTuple):
    drafter: str
    length: int

    def __str__(self) -> str:
        return f"{self.drafter}:{self.length}" if self.length else self.drafter


NO_SPECULATION = Arm("none", 0)


def parse_arms(spellings: Iterable[str], default_length: int) -> list[Arm]:
    """In the order given, each once."""
    return list(dict.fromkeys(arm for spelling in spellings for arm in _parse(spelling, default_length)))


def _parse(spelling: str, default_length: int) -> list[Arm]:
    parts = _SPELLING.fullmatch("".join(str(spelling).lower().split()))
    if parts is None:
        raise UserError(f"banditspec.arms: cannot read '{spelling}': write none, suffix, suffix:4 or suffix:1-4")
    drafter, first, last = parts.groups()
    require_choice("drafter", drafter, (NO_SPECULATION.drafter, *DRAFTERS))
    if drafter == NO_SPECULATION.drafter:
        require(first is None, f"banditspec.arms: none takes no length, as in '{spelling}'")
        return [NO_SPECULATION]
    shortest, longest = int(first or default_length), int(last or first or default_length)
    require(shortest <= longest, f"banditspec.arms: the lengths in '{spelling}' must ascend")
    require(longest <= LONGEST_DRAFT, f"banditspec.arms: '{spelling}' is past the limit of {LONGEST_DRAFT} tokens")
    return [Arm(drafter, length) if length else NO_SPECULATION for length in range(shortest, longest + 1)]
