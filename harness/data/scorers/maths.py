"""A scorer for answers that are mathematical expressions."""

import threading
from importlib.util import find_spec

from harness.core.errors import require
from harness.core.registry import register
from harness.data.scorers.text import BestOfAnswers

_MOST_SECONDS = 5


@register
class MathVerify(BestOfAnswers):
    """The output's final expression equals the answer's LaTeX in value, as the math-verify package judges."""

    name = "math_verify"

    @classmethod
    def validate(cls) -> None:
        require(find_spec("math_verify"), "grading mathematics needs math-verify: pip install 'harness[math]'")

    def compare(self, output: str, answer: str) -> float:
        self.validate()
        from math_verify import parse, verify

        # Its time limit is an alarm signal, which only the main thread can set.
        seconds = _MOST_SECONDS if threading.current_thread() is threading.main_thread() else None
        expected = parse(rf"\boxed{{{answer}}}", parsing_timeout=seconds)
        return float(verify(expected, parse(output, parsing_timeout=seconds), timeout_seconds=seconds))
