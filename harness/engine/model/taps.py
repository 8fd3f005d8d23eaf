"""Reads the residual stream between a model's layers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from harness.core.errors import require


@contextmanager
def tapping(model: PreTrainedModel, wanted: Iterable[int], found: dict[int, torch.Tensor]) -> Iterator[None]:
    """Within it, a forward pass fills `found` with what enters each wanted layer, [packed tokens, hidden size]."""
    count = model.config.get_text_config().num_hidden_layers
    layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == count)

    # Copies, because a layer may add to its input in place.
    def keep_input(index: int, _layer: torch.nn.Module, arguments: tuple) -> None:
        found[index] = arguments[0][0].clone()

    def keep_output(_layer: torch.nn.Module, _arguments: tuple, output: Any) -> None:
        found[count] = (output[0] if isinstance(output, tuple) else output)[0].clone()

    with ExitStack() as hooks:
        for index in wanted:
            require(0 <= index <= count, f"layer_inputs names layer {index}, and the model has {count} layers")
            if index == count:
                hooks.enter_context(layers[-1].register_forward_hook(keep_output))
            else:
                hooks.enter_context(layers[index].register_forward_pre_hook(partial(keep_input, index)))
        yield
