from dataclasses import dataclass, field, make_dataclass

import pytest

from harness.plan.knobs import knobs_of


@dataclass
class Base:
    inherited: int = 1  # It comes from the base.
    redeclared: int = 2  # The base explains it.


@dataclass
class Derived(Base):
    """A docstring.
Its second line is not indented, and # is no comment here.
    """  # fmt: skip

    redeclared: int = 3
    # A heading, parted from the fields by a blank line.

    beside: str = "a # b"  # It is explained beside.
    # It is explained above,
    # on two lines.
    above: float = 8e9
    wrapped: list[int] = field(  # It spans lines.
        default_factory=list
    )
    bare: str = "\n\n"  # type: ignore


def test_each_knob_gets_its_own_comment_and_its_default_as_typed():
    assert [(knob.key, knob.default, knob.explanation) for knob in knobs_of(Derived, "x.")] == [
        ("x.beside", "'a # b'", "It is explained beside."),
        ("x.above", "8e9", "It is explained above, on two lines."),
        ("x.wrapped", "[]", "It spans lines."),
        ("x.bare", r"'\n\n'", ""),
        ("x.inherited", "1", "It comes from the base."),
        ("x.redeclared", "3", "The base explains it."),
    ]


def test_a_class_inside_a_function_is_read():
    @dataclass
    class Local:
        share: float = 0.25  # It is indented.

    assert [(knob.default, knob.explanation) for knob in knobs_of(Local)] == [("0.25", "It is indented.")]


@pytest.mark.parametrize("default, typed", [(None, "null"), ("???", "(required)"), ("two words", "'two words'")])
def test_a_class_without_source_still_lists_its_knobs(default, typed):
    made = make_dataclass("Made", [("text", str | None, field(default=default))])
    assert [(knob.key, knob.default, knob.explanation) for knob in knobs_of(made)] == [("text", typed, "")]
