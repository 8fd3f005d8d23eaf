"""What drafters are made from, as planning sees it: a corpus, a smaller model, an EAGLE head. Imports no torch."""

import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.errors import require
from harness.core.models import ModelConfig, ModelFacts, resolve_model
from harness.data.rows import read_rows

if TYPE_CHECKING:
    from methods.banditspec import BanditSpec

HEAD_FORMAT = 1
HEAD_FORMAT_KEY = "harness_eagle_format"
HEAD_WEIGHTS = "model.safetensors"
_LARGEST_CORPUS_BYTES = 512 << 20
# Models that share a tokenizer may pad their embeddings differently: Qwen2 has 151,936 rows or 152,064.
_MOST_PADDING = 256


def check(knobs: "BanditSpec", target: ModelFacts) -> None:
    if "model" in knobs.drafters:
        own, wanted = _setting(draft_model_facts(knobs), "vocab_size"), _setting(target, "vocab_size")
        require(
            not (own and wanted) or abs(own - wanted) <= _MOST_PADDING,
            f"banditspec.draft_model {knobs.draft_model} has another vocabulary: {own} tokens, and the model {wanted}",
        )
    if "eagle" in knobs.drafters:
        check_head(str(knobs.eagle_head), head_facts(knobs), target)


def identities(knobs: "BanditSpec") -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "corpus" in knobs.drafters:
        path = Path(str(knobs.corpus)).expanduser()
        found["corpus"] = _corpus_digest(path, knobs.corpus_column, path.exists() and path.stat().st_ctime_ns)
    if "model" in knobs.drafters:
        found["model"] = draft_model_facts(knobs).revision
    if "eagle" in knobs.drafters:
        found["eagle"] = head_facts(knobs).revision
    return found


def draft_model_facts(knobs: "BanditSpec") -> ModelFacts:
    return resolve_model(ModelConfig(str(knobs.draft_model), knobs.draft_revision))


def head_facts(knobs: "BanditSpec") -> ModelFacts:
    return resolve_model(ModelConfig(str(knobs.eagle_head), knobs.eagle_revision))


def check_head(name: str, head: ModelFacts, target: ModelFacts) -> None:
    version = head.config.get(HEAD_FORMAT_KEY, HEAD_FORMAT)
    require(
        version == HEAD_FORMAT,
        f"the EAGLE head {name} has format {version}, and this harness reads format {HEAD_FORMAT}: upgrade harness",
    )
    require("draft_vocab_size" not in head.config, f"{name} is an EAGLE-3 head: only EAGLE-1 and EAGLE-2 heads load")
    for key, cause in (("vocab_size", "has another vocabulary"), ("hidden_size", "was made for another model")):
        own, wanted = _setting(head, key), _setting(target, key)
        require(wanted in (None, own), f"the EAGLE head {name} {cause}: its {key} is {own}, and the model's {wanted}")
    if Path(name).expanduser().is_dir():
        require_head_weights(name, Path(name).expanduser())


def require_head_weights(name: str, folder: Path) -> None:
    require(
        (folder / HEAD_WEIGHTS).is_file(),
        f"the EAGLE head {name} has no {HEAD_WEIGHTS}, and pytorch_model.bin is a pickle, which harness never reads: "
        f"convert it with safetensors.torch.save_file(torch.load('pytorch_model.bin'), '{HEAD_WEIGHTS}') "
        f"and give the folder that holds the result and config.json",
    )


def corpus_texts(path: Path, column: str) -> Iterator[str]:
    require(
        not path.is_file() or path.stat().st_size <= _LARGEST_CORPUS_BYTES,
        f"banditspec.corpus {path} is past the limit of {_LARGEST_CORPUS_BYTES >> 20} MiB",
    )
    found = False
    for row in read_rows(path, [column]):
        if (text := row.text(column, empty=True)).strip():
            found = True
            yield text
    require(found, f"banditspec.corpus {path} has no text in its column '{column}'")


@cache
def _corpus_digest(path: Path, column: str, _changed_ns: int) -> str:
    """Of the texts, so that how the file was saved does not count."""
    hashed = hashlib.sha256()
    for text in corpus_texts(path, column):
        hashed.update(text.encode() + b"\0")
    return hashed.hexdigest()


def _setting(facts: ModelFacts, key: str) -> Any:
    return facts.config.get("text_config", facts.config).get(key)
