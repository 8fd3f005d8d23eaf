"""An EAGLE-1 head (Li et al., 2024), from stock Llama modules, and its folder, laid out as the published ones are."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from harness.core.errors import UserError, require
from methods.banditspec.drafters.sources import HEAD_FORMAT, HEAD_FORMAT_KEY, HEAD_WEIGHTS

_SHAPE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)
_EMBEDDING = "embed_tokens.weight"
_FUSION = "embed_tokens."  # where the stock model holds what the checkpoint calls `fc`


@dataclass(frozen=True, repr=False)
class Head:
    config: Mapping[str, Any]
    weights: Mapping[str, torch.Tensor]  # under the published names


class Fusion(torch.nn.Module):
    """Takes the embedding's place: it mixes each token with the hidden state from which that token was chosen."""

    def __init__(self, size: int, bias: bool) -> None:
        super().__init__()
        self.fc = torch.nn.Linear(2 * size, size, bias)
        self.table: torch.Tensor  # not a parameter: it is the model's own
        self.hidden: torch.Tensor | None = None  # for the next pass's tokens

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded = self.table[tokens.to(self.table.device)].to(tokens.device)
        hidden = torch.zeros_like(embedded) if self.hidden is None else self.hidden.to(embedded).view_as(embedded)
        return self.fc(torch.cat([embedded, hidden], dim=-1))


def build_network(config: Mapping[str, Any], biases: frozenset[str] = frozenset({"fc.bias"})) -> LlamaForCausalLM:
    """Its base model is the head, newly initialised. The caller supplies `lm_head` and the fusion's `table`."""
    settings = LlamaConfig(**{key: config[key] for key in _SHAPE_KEYS if config.get(key) is not None})
    with init_empty_weights(include_buffers=False):  # the embedding and lm_head are never allocated
        network = LlamaForCausalLM(settings)
    head = network.model
    head.embed_tokens = Fusion(settings.hidden_size, "fc.bias" in biases)
    head.layers = torch.nn.ModuleList(type(layer)(settings, index) for index, layer in enumerate(head.layers))
    head.layers[0].input_layernorm = head.norm = network.lm_head = torch.nn.Identity()
    for name, module in head.layers.named_modules(prefix="layers"):
        if f"{name}.bias" in biases:  # Qwen2 has them on queries, keys and values
            module.bias = torch.nn.Parameter(torch.zeros(module.out_features))
    return network


def published_weights(network: LlamaForCausalLM) -> dict[str, torch.Tensor]:
    """The network's own tensors, not copies."""
    return {name.removeprefix(_FUSION): weight for name, weight in network.model.state_dict().items()}


def load_network(head: Head, table: torch.Tensor) -> LlamaForCausalLM:
    """`table` is the model's embedding. Published heads hold a frozen copy of it, which is not loaded."""
    network = build_network(head.config, frozenset(name for name in head.weights if name.endswith(".bias")))
    given = {name for name in head.weights if name != _EMBEDDING and not name.endswith("inv_freq")}
    own = published_weights(network)
    odd = sorted(given ^ set(own)) or [name for name in own if own[name].shape != head.weights[name].shape]
    require(
        not odd, f"banditspec.eagle_head is not an EAGLE-1 head that fits its config.json: see {', '.join(odd[:3])}"
    )
    for name, weight in own.items():
        weight.copy_(head.weights[name])
    network.model.embed_tokens.table = table.detach()
    return network.eval()


def read_head(folder: Path, config: Mapping[str, Any]) -> Head:
    try:
        return Head(config, load_file(folder / HEAD_WEIGHTS))
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {folder / HEAD_WEIGHTS}: {error}") from error


def write_head(head: Head, folder: Path) -> None:
    save_file({name: weight.cpu().contiguous() for name, weight in head.weights.items()}, folder / HEAD_WEIGHTS)
    config = {HEAD_FORMAT_KEY: HEAD_FORMAT, "model_type": "llama", **head.config}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
