"""Hydra's override grammar, read into plain values."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import accumulate
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException

from harness.commands.hydra.errors import hydra_errors
from harness.core.errors import require
from harness.plan.grid import require_within_limit
from harness.plan.spelling import spell
from harness.plan.yaml_limits import MOST_DIGITS, MOST_NESTING

_LONG_NUMBER = re.compile(rf"\d[\d_]{{{MOST_DIGITS}}}")
_ONE_TEXT = re.compile(r"""[^,\[{'"][^,]*""")


def parse(arguments: Iterable[str], loader: ConfigLoader | None = None) -> list[Override]:
    parser = OverridesParser.create(loader)
    return [_parse_one(parser, argument) for argument in arguments]


def _parse_one(parser: OverridesParser, argument: str) -> Override:
    key, equals, text = argument.partition("=")
    require(equals or argument.startswith("~"), f"'{argument}' is not of the form key=value")
    depths = accumulate((character in "[{(") - (character in "]})") for character in text)
    require(max(depths, default=0) <= MOST_NESTING, f"the value of {key} is nested more than {MOST_NESTING} deep")
    require(not _LONG_NUMBER.search(text), f"the value of {key} has a number of more than {MOST_DIGITS} digits")
    with hydra_errors(f"cannot read '{argument}' (text with special characters is written key=\"'text'\"): "):
        try:
            return parser.parse_overrides([argument])[0]
        except HydraException:
            # The grammar has no place for a path such as `données (1).csv`, though it can only be one text.
            if not _ONE_TEXT.fullmatch(text):
                raise
            return parser.parse_overrides([f"{key}={spell(text, escape=False)}"])[0]


def values_of(override: Override) -> list[Any]:
    require(not override.is_delete(), f"{override.input_line}: keys cannot be deleted; give it a value, or null")
    require(not override.is_interval_sweep(), f"{override.input_line}: a grid needs range() or a list of values")
    value = override.value()
    if isinstance(value, RangeSweep):
        return _range(value, override.input_line)
    if override.is_sweep_override():
        return list(override.sweep_iterator(Override._convert_value))
    return [value]


def _range(sweep: RangeSweep, text: str | None) -> list[Any]:
    """Counts in decimal: Hydra's own range(0.1,0.5,0.1) yields 0.30000000000000004."""
    bounds = (sweep.start, sweep.stop, sweep.step)
    start, stop, step = (Decimal(str(bound)) for bound in bounds)
    require(step and (start + stop + step).is_finite(), f"{text}: a range needs finite bounds and a step other than 0")
    count = math.ceil((stop - start) / step)
    require_within_limit(count)
    kind = int if all(isinstance(bound, int) for bound in bounds) else float
    return [kind(start + index * step) for index in range(count)]
