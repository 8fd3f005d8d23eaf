"""LongBench's similarity for a line of code, with each of the two matchers that `fuzzywuzzy` may pick."""

from difflib import SequenceMatcher

from harness.core.registry import register
from harness.data.scorers.text import BestOfAnswers


@register
class CodeDifflib(BestOfAnswers):
    """Similarity of the first line that is not a comment, by difflib."""

    name = "code_difflib"

    def ratio(self, line: str, answer: str) -> float:
        return SequenceMatcher(None, line, answer).ratio()

    def compare(self, output: str, answer: str) -> float:
        lines = output.lstrip("\n").split("\n")
        line = next((line for line in lines if "`" not in line and "#" not in line and "//" not in line), "")
        return 1.0 if line == answer else round(100 * self.ratio(line, answer)) / 100


@register
class CodeLevenshtein(CodeDifflib):
    """The same, by python-Levenshtein's ratio."""

    name = "code_levenshtein"

    def ratio(self, line: str, answer: str) -> float:
        from rapidfuzz.distance import Indel

        return Indel.normalized_similarity(line, answer)
