"""Whether a value that was read from JSON fits a type annotation.

It is more lenient than a validation library, as methods' own records have always been: any number will do for any
other, and an entry of a mapping may be null.
"""

from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

_MOST_NESTING = 32
_LARGEST_INTEGER = 2**64


@cache
def checker(annotation: Any) -> Callable[[Any], bool]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return _is_plain
    if annotation in (int, float):
        return _is_number
    if origin is Literal:
        return lambda value: value in arguments
    parts = list(map(checker, arguments))
    if origin is UnionType:
        first, rest = parts[0], checker(_union(arguments[1:]))
        return lambda value: first(value) or rest(value)
    if annotation == list[int]:  # token ids are most of a log, so they are checked without a call for each
        return lambda value: type(value) is list and set(map(type, value)) <= {int} and _is_small(value)
    if origin is list:
        return lambda value: type(value) is list and all(map(parts[0], value))
    if origin is tuple:
        return lambda value: type(value) is list and len(value) == len(parts) and all(map(parts[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(each is None or parts[1](each) for each in value.values())
    assert annotation in (str, bool, NoneType), annotation
    return lambda value: type(value) is annotation


def _union(annotations: tuple[Any, ...]) -> Any:
    return annotations[0] if len(annotations) == 1 else annotations[0] | _union(annotations[1:])


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < _LARGEST_INTEGER)


def _is_small(integers: list[int]) -> bool:
    return not integers or -1 <= min(integers) <= max(integers) < _LARGEST_INTEGER


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | dict):
        inner = value.values() if isinstance(value, dict) else value
        return depth < _MOST_NESTING and all(_is_plain(each, depth + 1) for each in inner)
    return type(value) is not int or value.bit_length() < 1000  # it must convert to a float
