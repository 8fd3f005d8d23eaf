"""Guesses at later layers' experts. The default predictor needs no training."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from harness.core.errors import require
from harness.engine import Engine, ExpertLayer, Routing, Runtime
from methods.expert_cache.stride import Stride, on_routing

Scores = dict[int, list[float]]  # by target layer: each expert's score, summed over the pass's tokens
Sink = Callable[[int, Callable[[], Scores]], None]  # takes the moment, and the prediction to be made at it


class Predictor(Runtime):
    """Its owner passes on the runtime's hooks. It predicts in decoding passes only."""

    def routed(self, layer: int, routing: Routing) -> None:
        """Called in decoding passes, once a layer's router has decided."""


class RouterPredictor(Predictor):
    """Applies later layers' own routers to this layer's router input."""

    def __init__(self, engine: Engine, stride: Stride, sink: Sink) -> None:
        self._sink = sink
        self._routers = [_Router(engine, layer) for layer in engine.expert_layers]
        self._plan = stride.plan(len(self._routers))

    def routed(self, layer: int, routing: Routing) -> None:
        if layer in self._plan:
            self._sink(on_routing(layer), partial(self._predict, self._plan[layer], routing.hidden))

    def _predict(self, targets: range, hidden: torch.Tensor) -> Scores:
        return {target: self._routers[target].scores(hidden) for target in targets}


class _Router:
    """A router's scores without its top-k. Limits on groups of experts are left out."""

    def __init__(self, engine: Engine, layer: ExpertLayer) -> None:
        block = engine.model.get_submodule(layer.name.rpartition(".")[0])
        tensors = {
            name: tensor
            for name, tensor in (*block.named_parameters(), *block.named_buffers())
            if not tensor.is_meta and ("." not in name or name.split(".")[0] in ("gate", "router"))
        }
        matrices = [
            name for name, tensor in tensors.items() if tensor.shape == (layer.count, engine.config.hidden_size)
        ]
        matrices = [name for name in matrices if name.endswith("weight")]
        require(
            len(matrices) == 1,
            f"{engine.config.model_type} models have no linear router to predict with: "
            "set expert_cache.num_predict_expert_per_layer=0, or use `harness train-predictor`",
        )
        self._weight = tensors[matrices[0]]
        self._bias = tensors.get(matrices[0].removesuffix("weight") + "bias")
        corrections = (tensor for name, tensor in tensors.items() if name.endswith(("correction_bias", "expert_bias")))
        self._correction = next(corrections, None)

    def scores(self, hidden: torch.Tensor) -> list[float]:
        logits = F.linear(hidden.to(self._weight.dtype), self._weight, self._bias)
        if self._correction is None:
            scores = logits.softmax(dim=-1, dtype=torch.float32)
        else:
            scores = logits.float().sigmoid() + self._correction.view(-1)
        return scores.tolist()[0] if len(scores) == 1 else scores.sum(dim=0).tolist()
