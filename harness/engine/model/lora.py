"""Merges a LoRA adapter into a model's weights, so that it runs through the same kernels as any other model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from transformers import PreTrainedModel

from harness.core.errors import UserError, require
from harness.core.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.core.pretrained.files import ModelFiles

_ADAPTER_NAME = "default"


@contextmanager
def hidden_from(folder: Path) -> Iterator[Path]:
    """The folder without its adapter, which transformers would attach unmerged, or skip if peft were absent."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with TemporaryDirectory() as view:
        for file in folder.iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(view, file.name).symlink_to(file.resolve())
        yield Path(view)


def merged(model: PreTrainedModel, adapter: ModelFiles) -> PreTrainedModel:
    from peft import PeftConfig, PeftModel

    folder = adapter.download([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    _make_room_for_added_tokens(model, folder / ADAPTER_WEIGHTS)
    adapted = PeftModel(model, PeftConfig.from_pretrained(str(folder)), _ADAPTER_NAME)
    try:
        report = adapted.load_adapter(str(folder), _ADAPTER_NAME)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise UserError(f"the adapter {adapter.name} was made for another model: {cause}") from error
    # peft would carry on with part of the adapter.
    unmatched = sorted([*report.missing_keys, *report.unexpected_keys])
    require(not unmatched, f"the adapter {adapter.name} was made for another model: {unmatched[:2]} match nothing")
    return adapted.merge_and_unload()


def _make_room_for_added_tokens(model: PreTrainedModel, weights: Path) -> None:
    """An adapter that was trained with new tokens holds a longer table of embeddings."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    endings = (f"{name}.weight", f"{name}.base_layer.weight")
    with safe_open(weights, framework="pt") as file:
        rows = [file.get_slice(key).get_shape()[0] for key in file.keys() if key.endswith(endings)]  # noqa: SIM118
    if rows and rows[0] != embeddings.num_embeddings:
        model.resize_token_embeddings(rows[0], mean_resizing=False)
