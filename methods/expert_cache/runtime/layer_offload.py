"""The usual way to run a model that does not fit: accelerate brings in each offloaded layer whole, in every pass."""

from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from accelerate import dispatch_model
from transformers import PreTrainedModel

from harness.core.paths import user_cache
from harness.engine import Batch, Device, Engine, ModelSource, Pass, Runtime
from methods.expert_cache.counts import Counts, fresh_counts, row_figures
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.runtime.blocks import decoder_blocks, moe_layers
from methods.expert_cache.runtime.link import wait_until


def load_with_accelerate(source: ModelSource, device: Device, cache_rate: float) -> PreTrainedModel:
    skeleton = source.skeleton()
    offloaded = offloaded_blocks(skeleton, cache_rate)
    slow, fast = ("cpu", device.torch.index) if device.gpus else ("disk", "cpu")
    placement = {name: slow if name in offloaded else fast for name in _parts(skeleton, set(decoder_blocks(skeleton)))}
    folder = TemporaryDirectory(dir=user_cache("experts"))
    if source.settings.random_weights:
        model = source.fill_randomly(skeleton, Device("cpu"))
        dispatch_model(model, placement, main_device=device.torch, offload_dir=folder.name)
    else:
        model = source.from_pretrained(device_map=placement, offload_folder=folder.name)
    model.offload_folder, model.offloaded_blocks = folder, len(offloaded)  # the folder goes when the model does
    return model


def offloaded_blocks(model: PreTrainedModel, cache_rate: float) -> list[str]:
    """The fewest last blocks that, with room for one module in use, leave no more resident than the cache would."""
    layers = moe_layers(model)
    geometry = Geometry(len(layers), layers[0].count)
    absent_experts = geometry.layers * geometry.experts - geometry.slots(cache_rate)
    to_free = absent_experts * sum(weight.nbytes for weight in layers[0].weights(0).values())
    in_use = sum(weight.nbytes for weight in layers[0].module.parameters()) if to_free else 0
    chosen, freed = [], 0
    for name, block in reversed(decoder_blocks(model).items()):
        if freed < to_free + in_use:
            chosen.append(name)
            freed += sum(weight.nbytes for weight in block.parameters())
    return chosen


def _parts(module: torch.nn.Module, blocks: set[str], prefix: str = "") -> list[str]:
    """The blocks, and the largest modules and tensors that cover the rest."""
    parts = [
        prefix + name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    for name, child in module.named_children():
        path = prefix + name
        parts += _parts(child, blocks, f"{path}.") if any(block.startswith(f"{path}.") for block in blocks) else [path]
    return parts


class OffloadMeter(Runtime):
    """Counts and throttles what accelerate's hooks load."""

    def __init__(self, engine: Engine, seconds_per_byte: float) -> None:
        self._device, self._seconds_per_byte = engine.device, seconds_per_byte
        self._stages = fresh_counts()
        self._counts: Counts | None = None
        self._hooks = []
        for module in engine.model.modules():
            hook = getattr(module, "_hf_hook", None)
            for part in getattr(hook, "hooks", [hook]):
                if getattr(part, "offload", False):
                    names = [name for name, _ in module.named_parameters(recurse=part.place_submodules)]
                    size = sum(part.weights_map[name].nbytes for name in names)
                    part.pre_forward = partial(self._metered, part.pre_forward, size)
                    self._hooks.append(part)

    def before_pass(self, current: Pass) -> None:
        self._counts = self._stages.get(current.stage)

    def after_pass(self, current: Pass) -> None:
        self._counts = None

    def finish(self, batch: Batch) -> None:
        stages, self._stages = self._stages, fresh_counts()
        for row in batch.rows:
            row.figures |= row_figures(stages, len(batch.rows))
            row.mark_active(bool(self._hooks))

    def close(self) -> None:
        for hook in self._hooks:
            del hook.pre_forward

    def _metered(self, load: Any, size: int, *arguments: Any, **options: Any) -> Any:
        if self._counts is None:
            return load(*arguments, **options)
        began = self._device.now()
        result = load(*arguments, **options)
        wait_until(began + size * self._seconds_per_byte)
        self._counts.uses += 1
        self._counts.moved_bytes += size
        self._counts.stall_s += perf_counter() - began
        return result
