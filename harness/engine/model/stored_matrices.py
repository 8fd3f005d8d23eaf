"""Matrices as quantised checkpoints store them: GPTQ's, and gpt-oss's MXFP4. Each expands itself on its own device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch

from harness.core.errors import require

_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MXFP4_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class StoredMatrix:
    tensors: Mapping[str, torch.Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the model's weight."""
        raise NotImplementedError

    def expanded(self, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Gptq(StoredMatrix):
    """A weight is `scale * (code - zero)`, with a scale and a zero for each output in each group of inputs.

    `qweight` packs the codes into 32-bit words along the inputs, and `qzeros` packs the zeros along the outputs.
    `g_idx` has each input's group.
    """

    bits: int
    zero_offset: int  # the first version of the format stores each zero less one

    @property
    def shape(self) -> tuple[int, ...]:
        words, outputs = self.tensors["qweight"].shape
        return outputs, words * 32 // self.bits

    def expanded(self, dtype: torch.dtype) -> torch.Tensor:
        groups, top_code = self.tensors["g_idx"], 2**self.bits - 1
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=groups.device)
        codes = (self.tensors["qweight"][:, None] >> shifts[:, None]).flatten(0, 1) & top_code
        zeros = ((self.tensors["qzeros"][..., None] >> shifts).flatten(1) + self.zero_offset) & top_code
        weight = (codes - zeros.index_select(0, groups)) * self.tensors["scales"].float().index_select(0, groups)
        return weight.to(dtype).T.contiguous()


@dataclass(frozen=True)
class Mxfp4(StoredMatrix):
    """A weight is a 4-bit float times a power of two that 32 inputs share. A byte has the earlier code in its low half.

    `blocks` is [..., outputs, groups, 16] and `scales` is [..., outputs, groups]. The weight is [..., inputs, outputs].
    """

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, outputs, groups, size = self.tensors["blocks"].shape
        return *experts, groups * size * 2, outputs

    def expanded(self, dtype: torch.dtype) -> torch.Tensor:
        blocks = self.tensors["blocks"]
        values = _fp4_pairs(blocks.device)[blocks.int()].flatten(-2)
        exponents = self.tensors["scales"].int()[..., None] - _MXFP4_EXPONENT_BIAS
        return torch.ldexp(values, exponents).to(dtype).flatten(-2).mT.contiguous()

    def __getitem__(self, expert: int) -> Self:
        return replace(self, tensors={name: tensor[expert] for name, tensor in self.tensors.items()})


Stored = torch.Tensor | StoredMatrix


def with_matrices(tensors: Mapping[str, torch.Tensor], quantisation: Mapping[str, Any]) -> dict[str, Stored]:
    """A checkpoint's tensors, and each quantised matrix under the name that its plain weight would have."""
    matrices: dict[str, Stored] = {}
    parts: set[str] = set()
    if quantisation.get("quant_method") == "gptq":
        layers = _stems(tensors, ".qweight")
        matrices = {f"{layer}.weight": _gptq(tensors, layer, quantisation) for layer in layers}
        parts = {f"{layer}.{part}" for layer in layers for part in _GPTQ_PARTS}
    elif quantisation.get("quant_method") == "mxfp4":
        matrices = {name: _mxfp4(tensors, name) for name in _stems(tensors, "_blocks")}
        parts = {f"{name}_{part}" for name in matrices for part in ("blocks", "scales")}
    return {key: tensor for key, tensor in tensors.items() if key not in parts} | matrices


def _stems(tensors: Mapping[str, torch.Tensor], ending: str) -> list[str]:
    return [key.removesuffix(ending) for key in tensors if key.endswith(ending)]


def _gptq(tensors: Mapping[str, torch.Tensor], layer: str, quantisation: Mapping[str, Any]) -> Gptq:
    bits = quantisation["bits"]
    parts = {name: tensors[f"{layer}.{name}"] for name in _GPTQ_PARTS if f"{layer}.{name}" in tensors}
    require(parts.keys() >= {"qzeros", "scales"}, f"the checkpoint lacks the zeros or the scales of {layer}")
    matrix = Gptq(parts, bits, zero_offset=int(quantisation.get("checkpoint_format") != "gptq_v2"))
    (outputs, inputs), groups = matrix.shape, len(parts["scales"])
    if "g_idx" not in parts:
        size = quantisation.get("group_size", -1)
        parts["g_idx"] = torch.arange(inputs, dtype=torch.int32) // (size if size > 0 else inputs)
    shapes = [parts[name].shape for name in _GPTQ_PARTS[1:]]
    fits = shapes == [(groups, outputs * bits // 32), (groups, outputs), (inputs,)]
    in_range = 0 <= parts["g_idx"].min() <= parts["g_idx"].max() < groups
    require(fits and in_range, f"the tensors of {layer} are not those of GPTQ in {bits} bits, as config.json says")
    return matrix


def _mxfp4(tensors: Mapping[str, torch.Tensor], name: str) -> Mxfp4:
    blocks, scales = tensors[f"{name}_blocks"], tensors.get(f"{name}_scales")
    require(scales is not None and scales.shape == blocks.shape[:-1], f"the checkpoint lacks the scales of {name}")
    return Mxfp4({"blocks": blocks, "scales": tensors[f"{name}_scales"]})


@cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """[256, 2]: the two values in each byte."""
    values, byte = torch.tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)]), torch.arange(256)
    return torch.stack([values[byte & 15], values[byte >> 4]], dim=1).to(device)
