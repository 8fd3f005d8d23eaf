"""One row of a file, whose errors say where it came from."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from harness.core.errors import UserError

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=1024)
def column_key(column: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(column).strip().casefold())


def is_valid_text(text: str) -> bool:
    """JSON can spell half of a character, which no tokenizer takes."""
    return not _LONE_SURROGATE.search(text)


@dataclass(frozen=True)
class Row:
    """Column names match whatever their letter case, and with spaces or hyphens for underscores."""

    where: str  # file:line
    values: Mapping[str, Any]
    untyped: bool = False  # CSV, where every cell is text

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}")

    def _names(self, column: str) -> list[str]:
        return [name for name in self.values if column_key(name) == column_key(column)]

    def has(self, column: str) -> bool:
        return bool(self._names(column))

    def get(self, column: str) -> Any:
        """The value, or None where the column is absent."""
        names = self._names(column)
        if len(names) > 1:
            raise self.error(f"columns '{names[0]}' and '{names[1]}' have the same name")
        return self.values[names[0]] if names else None

    def value(self, column: str) -> Any:
        if not self.has(column):
            raise self.error(f"no column '{column}'; found {', '.join(map(repr, self.values)) or 'none'}")
        return self.get(column)

    def text(self, column: str, empty: bool = False) -> str:
        text = self._as_text(column, self.value(column))
        if not (empty or text.strip()):
            raise self.error(f"'{column}' is empty")
        return text

    def texts(self, column: str) -> tuple[str, ...]:
        """A list of texts, or one text. A CSV cell may spell the list as JSON or Python does."""
        value = self.value(column)
        if self.untyped and re.fullmatch(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", value, re.DOTALL):
            value = self._spelt_list(column, value.strip())
        if isinstance(value, list):
            return tuple(self._as_text(column, item) for item in value)
        text = self._as_text(column, value)
        return (text,) if text.strip() else ()

    def objects(self, column: str) -> list["Row"]:
        """A list of objects, or an object of equally long lists, which is how the hub stores one."""
        value = self.value(column) or []
        if isinstance(value, dict) and all(isinstance(items, list) for items in value.values()):
            value = [dict(zip(value, items, strict=True)) for items in zip_longest(*value.values())]
        if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise self.error(f"'{column}' must be a list of objects")
        return [Row(f"{self.where}, in '{column}'", item) for item in value]

    def number(self, column: str) -> float:
        value = self.value(column)
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)) and not isinstance(value, bool):
                return number
        raise self.error(f"'{column}' must be a number such as 1.5, not {value!r:.40}")

    def _spelt_list(self, column: str, cell: str) -> Any:
        with suppress(ValueError):
            return json.loads(cell)
        # Python would join the items of NumPy's ['a' 'b'] into one.
        with suppress(ValueError, SyntaxError):
            if not re.search(r"""["']\s+["']""", cell):
                return ast.literal_eval(cell)
        raise self.error(f"""'{column}' is a broken list: write it as ["one", "two"]""")

    def _as_text(self, column: str, value: object) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, list | dict | bytes):
            raise self.error(f"'{column}' must be text, not {type(value).__name__}")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if not is_valid_text(text):
            raise self.error(f"'{column}' holds half of a Unicode character (a lone surrogate)")
        return text
