"""A trained predictor: small networks on the CPU that map features to later layers' scores."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from harness.engine import Engine
from methods.expert_cache.runtime.features import Features
from methods.expert_cache.runtime.predictors import Scores, Sink
from methods.expert_cache.stored import explained, read_arrays
from methods.expert_cache.stride import Stride

KIND = "predictor"
LINEARS = 3
Network = list[tuple[torch.Tensor, torch.Tensor]]  # each linear layer's weight and bias


def run_network(network: Network, features: torch.Tensor, dropout: float = 0.0) -> torch.Tensor:
    for weight, bias in network[:-1]:
        features = F.dropout(F.linear(features, weight, bias).relu(), dropout, training=dropout > 0)
    return F.linear(features, *network[-1])


class LearnedPredictor(Features):
    def __init__(self, engine: Engine, stride: Stride, path: Path, sink: Sink) -> None:
        self._sink = sink
        self._networks: dict[int, list[tuple[range, Network]]] = {}
        tensors = {name: torch.from_numpy(array) for name, array in read_arrays(path, KIND).items()}
        with explained(path, KIND):
            for name, (source, targets) in stride.networks(len(engine.expert_layers)).items():
                network = [(tensors[f"{name}.{i}.weight"], tensors[f"{name}.{i}.bias"]) for i in range(LINEARS)]
                self._networks.setdefault(source, []).append((targets, network))
        super().__init__(engine, stride, self._offer)

    def _offer(self, moment: int, source: int, features: torch.Tensor) -> None:
        self._sink(moment, partial(self._predict, source, features))

    def _predict(self, source: int, features: torch.Tensor) -> Scores:
        features = features.to("cpu", torch.float32)
        scores: Scores = {}
        for targets, network in self._networks[source]:
            summed = run_network(network, features).sum(dim=0).view(len(targets), -1)
            scores.update(zip(targets, summed.tolist(), strict=True))
        return scores
