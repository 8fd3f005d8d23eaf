"""Loads a model with its routed experts left in the slow tier: pinned memory for a GPU, mapped files for a CPU."""

import mmap
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile

import torch
from transformers import PreTrainedModel

from harness.core.errors import require
from harness.core.paths import user_cache
from harness.engine import Device, ExpertLayer, ModelSource
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.runtime.blocks import moe_layers
from methods.expert_cache.weights.checkpoint import Checkpoint
from methods.expert_cache.weights.encodings import Encoding, Quantised, Tensors

_FUSED = "gate_up_proj"  # two weight tensors in one
_ALIGNMENT = 256
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token")


@dataclass(frozen=True)
class SlowTier:
    geometry: Geometry
    encoding: Encoding
    layout: Tensors  # a slot's tensors, on the meta device
    pieces: list[list[torch.Tensor]]  # by key; flat, and in the order of `pieces_of`

    def empty_slots(self, count: int, device: Device) -> Tensors:
        """Each tensor with a line for each slot. Zeroed, so that their pages are mapped before any copy is timed."""
        return {
            name: device.weight_tensor((count, *like.shape), like.dtype).zero_() for name, like in self.layout.items()
        }


def pieces_of(tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    return [piece for name, tensor in tensors.items() for piece in _split(name, tensor)]


def _split(name: str, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensor.reshape(-1).chunk(2 if name == _FUSED else 1)


def load_offloaded(source: ModelSource, device: Device, bits: int | None) -> PreTrainedModel:
    """The model's `slow_tier` attribute holds the experts; their own parameters stay on the meta device."""
    model = source.skeleton()
    layers = moe_layers(model)
    shapes = [{name: getattr(layer.module, name).shape for name in layer.weight_names} for layer in layers]
    require(all(shape == shapes[0] for shape in shapes), "the expert cache needs all MoE layers to be of one shape")
    routed = {f"{layer.name}.{name}" for layer in layers for name in layer.weight_names}
    top_k = next((k for key in _TOP_K_KEYS if (k := getattr(model.config.get_text_config(), key, None))), 1)

    checkpoint = None if source.settings.random_weights else Checkpoint(source.checkpoint_folder(), model)
    if checkpoint is None:
        source.fill_randomly(model, device, skip=routed.__contains__)
    else:
        _fill_dense(model, checkpoint, routed, source.dtype, device)

    stored = {checkpoint.dtype(name) if checkpoint else getattr(source.config, "dtype", None) for name in routed}
    held = device.expert_dtype(layers[0], (stored.pop() if len(stored) == 1 else None) or source.dtype)
    like = layers[0].weights(0)
    encoding = Encoding(like, held) if bits is None else Quantised(like, source.dtype, bits)
    layout = encoding.layout()

    def stacked(name: str) -> torch.Tensor:
        if checkpoint is None:
            return source.random_weight(name, model.get_parameter(name).shape)
        return checkpoint.read(name)[name].to(source.dtype)

    pieces = _mapped(checkpoint, layers, layout) if checkpoint and bits is None and not device.gpus else None
    if pieces is None:
        arena = _Arena(device, len(layers) * layers[0].count * sum(like.nbytes for like in layout.values()))
        pieces = [list(map(arena.keep, pieces_of(expert))) for expert in _encoded(stacked, layers, encoding, device)]
    piece_bytes = tuple(piece.nbytes for piece in pieces[0])
    slot_bytes = sum(like.nbytes for like in layout.values())
    geometry = Geometry(
        len(layers), layers[0].count, top_k if isinstance(top_k, int) else max(top_k), piece_bytes, slot_bytes
    )
    model.slow_tier = SlowTier(geometry, encoding, layout, pieces)
    return model


def _fill_dense(
    model: PreTrainedModel, checkpoint: Checkpoint, routed: set[str], dtype: torch.dtype, device: Device
) -> None:
    wanted = model.state_dict()
    special = model._get_dtype_plan(dtype)  # such as routers that stay in float32
    loaded = {}
    for name in set(checkpoint.names) - routed:
        for key, tensor in checkpoint.read(name).items():
            kept = (kind for pattern, kind in special.items() if re.search(pattern.replace("*", ".*"), key))
            loaded[key] = tensor.to(device.torch, next(kept, wanted[key].dtype))
    model.load_state_dict(loaded, strict=False, assign=True)
    absent = set(wanted) - set(loaded) - routed
    model.tie_weights(missing_keys=absent)
    require(not absent, f"the checkpoint lacks {len(absent)} weights: {sorted(absent)[:3]}")
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device.torch))


def _mapped(checkpoint: Checkpoint, layers: list[ExpertLayer], layout: Tensors) -> list[list[torch.Tensor]] | None:
    """The pieces where they lie in the checkpoint, if they lie there as a slot wants them."""
    sizes = [piece.numel() for piece in pieces_of(layout)]
    found = []
    for layer in layers:
        experts: list[list[torch.Tensor]] = [[] for _ in range(layer.count)]
        for name in layout:
            stored = checkpoint.mapped_experts(f"{layer.name}.{name}")
            if stored is None:
                return None
            for pieces, parts in zip(experts, stored, strict=True):
                pieces += _split(name, parts[0]) if len(parts) == 1 else [part.view(-1) for part in parts]
        found += experts
    return found if all([piece.numel() for piece in pieces] == sizes for pieces in found) else None


def _encoded(
    stacked: Callable[[str], torch.Tensor], layers: list[ExpertLayer], encoding: Encoding, device: Device
) -> Iterator[Tensors]:
    """A layer at a time, so that the host never holds the experts twice."""
    for layer in layers:
        weights = {name: stacked(f"{layer.name}.{name}") for name in layer.weight_names}
        for expert in range(layer.count):
            yield encoding.encode({name: weight[expert] for name, weight in weights.items()}, device)


class _Arena:
    """Slow memory in blocks whose size is a power of two, because torch rounds pinned allocations up to one."""

    def __init__(self, device: Device, expected_bytes: int) -> None:
        self._device = device
        self._block_bytes = min(expected_bytes, 1 << 30)
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, piece: torch.Tensor) -> torch.Tensor:
        if len(self._free) < piece.nbytes:
            self._free = self._block(1 << (max(self._block_bytes, piece.nbytes) - 1).bit_length())
        kept = self._free[: piece.nbytes].view(piece.dtype).copy_(piece)
        self._free = self._free[piece.nbytes + -piece.nbytes % _ALIGNMENT :]
        return kept

    def _block(self, size: int) -> torch.Tensor:
        if self._device.gpus:
            return self._device.host_tensor([size], torch.uint8)
        with TemporaryFile(dir=user_cache("experts")) as file:
            file.truncate(size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
