"""LongBench's scorers for Chinese, which segment with jieba."""

import string
import warnings
from functools import cache
from typing import Any

from harness.core.registry import register
from harness.data.scorers.rouge import RougeL
from harness.data.scorers.text import BestOfAnswers, overlap_f1

# The marks that LongBench deletes. It has 》 but not 《, and scores depend on that.
_MARKS = (
    "！？｡。＂＃＄％＆＇（）＊＋，－／：；＜＝＞＠［＼］＾＿｀｛｜｝～｟｠｢｣､、〃》"
    "「」『』【】〔〕〖〗〘〙〚〛〜〝〞〟〰〾〿–—‘’‛“”„‟…‧﹏"
)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation + _MARKS)


@cache
def _segmenter() -> Any:
    """Built from jieba's own dictionary: left alone, it would trust any jieba.cache in the temporary folder."""
    with warnings.catch_warnings(action="ignore"):
        import jieba
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


def _words(text: str) -> list[str]:
    pieces = ("".join(piece.lower().translate(_NO_PUNCTUATION).split()) for piece in _segmenter().cut(text))
    return [piece for piece in pieces if piece]


@register
class ChineseF1(BestOfAnswers):
    """Word overlap for Chinese."""

    name = "f1_zh"

    def compare(self, output: str, answer: str) -> float:
        return overlap_f1(_words(output), _words(answer))


@register
class ChineseRougeL(RougeL):
    """LongBench's ROUGE-L for Chinese."""

    name = "rouge_l_zh"

    def compare(self, output: str, answer: str) -> float:
        return super().compare(" ".join(_segmenter().cut(output)), " ".join(_segmenter().cut(answer)))
