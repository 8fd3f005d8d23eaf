"""A head's folder, laid out as the published ones are."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from harness.core.errors import UserError, require
from methods.banditspec.heads.layouts import EAGLE1_FORMAT, EAGLE3_FORMAT, FORMAT_KEY, WEIGHTS, is_eagle3

EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True, repr=False)
class Head:
    config: Mapping[str, Any]
    weights: Mapping[str, torch.Tensor]  # under the published names


def read_head(folder: Path, config: Mapping[str, Any]) -> Head:
    try:
        return Head(config, load_file(folder / WEIGHTS))
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {folder / WEIGHTS}: {error}") from error


def write_head(head: Head, folder: Path) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    weights = {name: weight.to("cpu", copy=True).contiguous() for name, weight in head.weights.items()}
    save_file(weights, folder / WEIGHTS)
    version = EAGLE3_FORMAT if is_eagle3(head.config) else EAGLE1_FORMAT
    config = {FORMAT_KEY: version, "model_type": "llama", **head.config}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def copy_weights(given: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor], generation: str) -> None:
    """Fills a network's tensors from a checkpoint's, which must have the same names and shapes."""
    names = {name for name in given if not name.endswith("inv_freq")}
    odd = sorted(names ^ set(own)) or [name for name in own if own[name].shape != given[name].shape]
    require(
        not odd,
        f"banditspec.eagle_head is not an {generation} head that fits its config.json: see {', '.join(odd[:3])}",
    )
    for name, weight in own.items():
        weight.copy_(given[name])
