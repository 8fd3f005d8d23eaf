"""The engine's public face: all that a method may use. Importing it imports torch."""

from harness.core.request import Request
from harness.engine.batch import Batch, Row
from harness.engine.core import Engine
from harness.engine.device import CopyLane, Device, Fence
from harness.engine.experts import ExpertLayer, Routing, expert_layers
from harness.engine.kv import KVBlock, KVStore
from harness.engine.linear import prepack_linears
from harness.engine.loop import generate, step
from harness.engine.model.loading import ModelSource
from harness.engine.model.prompts import Prompter
from harness.engine.passes import Feed, Pass
from harness.engine.sampling import Sampling
from harness.engine.seams import (
    ContextSource,
    Draft,
    ExpertSource,
    Keeper,
    LayerView,
    ModelLoader,
    Proposer,
    Runtime,
    Transport,
    Verdict,
)

__all__ = [
    "Batch",
    "ContextSource",
    "CopyLane",
    "Device",
    "Draft",
    "Engine",
    "ExpertLayer",
    "ExpertSource",
    "Feed",
    "Fence",
    "KVBlock",
    "KVStore",
    "Keeper",
    "LayerView",
    "ModelLoader",
    "ModelSource",
    "Pass",
    "Prompter",
    "Proposer",
    "Request",
    "Routing",
    "Row",
    "Runtime",
    "Sampling",
    "Transport",
    "Verdict",
    "expert_layers",
    "generate",
    "prepack_linears",
    "step",
]
