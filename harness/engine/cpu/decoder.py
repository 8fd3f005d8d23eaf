"""Binds kernels/decoder.cpp, which runs all of a decoder's layers in one call.

A layer is a fixed sequence of steps. The call returns to Python only for the steps that a method takes part in.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any

import torch

from harness.engine.cpu import bindings
from harness.engine.cpu.attention import PassAttention
from harness.engine.cpu.experts import ExpertWeights, resident_weights
from harness.engine.cpu.linear import PackedLinear, SiblingLinear
from harness.engine.cpu.linear_kernel import DTYPES, SOURCE, Matrix, PanelWeights, narrowest
from harness.engine.forward.batch import ForwardBatch
from harness.engine.forward.native import Rope
from harness.engine.model.specs import DecoderSpec, LayerSpec, MoeSpec, NotNative


class _Step(IntEnum):
    ENTER = 0  # nothing is computed
    QKV = 1
    ATTEND = 2
    MLP = 3  # the output projection, the dense MLP or shared expert, and the router
    EXPERTS = 4
    COMBINE = 5


# These mirror the structs in kernels/decoder.cpp.
class _Norm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("size", c_int64), ("epsilon", c_double))


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, _Norm) for name in ("input_norm", "q_norm", "k_norm", "post_attention_norm")),
        *((name, Matrix) for name in ("qkv", "o_proj", "gate_up", "down", "output_gate", "router")),
        *((name, c_int64) for name in ("uses_rope", "top_k", "renormalises")),
        ("experts", ExpertWeights),
    )


class _Decoder(ctypes.Structure):
    _fields_ = (
        ("layers", c_void_p),
        *((name, c_int64) for name in ("hidden_size", "num_heads", "num_kv_heads", "head_dim")),
        ("residual_multiplier", c_double),
    )


class _Activations(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("hidden", "cos", "sin", "qkv", "attended", "normed", "rounded_qkv", "queries")),
        *((name, c_void_p) for name in ("topk_ids", "topk_weights", "expert_outputs", "attention")),
        *((name, c_int64) for name in ("num_tokens", "threads")),
    )


class CpuDecoder:
    def __init__(self, spec: DecoderSpec) -> None:
        self._run_steps: Any = bindings.kernel(
            SOURCE, "run_steps", (c_void_p, c_void_p, c_int64, c_int64), ctypes.c_int
        )
        if self._run_steps is None:
            raise NotNative("its kernels need a C++ compiler with OpenMP")
        if spec.embed_tokens.weight.dtype not in DTYPES:
            raise NotNative("on a CPU it computes only in float32 or bfloat16")
        self.spec = spec
        self._owned: list[object] = []  # what the structs point to, beyond the model's own weights
        self._layers = (_Layer * len(spec.layers))(*map(self._describe, spec.layers))
        sizes = spec.hidden_size, spec.num_heads, spec.num_kv_heads, spec.head_dim
        self._decoder = _Decoder(ctypes.addressof(self._layers), *sizes, spec.residual_multiplier)
        self.top_k = max(layer.top_k for layer in self._layers)
        self._moe_layers = [index for index, layer in enumerate(spec.layers) if layer.moe]
        self._without_kernel = [index for index in self._moe_layers if not self._layers[index].experts.run]

    def run(self, hidden: torch.Tensor, rope: Rope | None, batch: ForwardBatch) -> torch.Tensor:
        state = _PassState(self, hidden, rope, batch)
        done = 0
        for step in self._python_steps(batch, state):
            self._run(state, done, step)
            index, kind = divmod(step, len(_Step))
            if kind == _Step.ENTER:
                batch.enter_layer(index, state.hidden())
            elif kind == _Step.ATTEND:
                state.attend(index)
            else:
                state.run_experts(self.spec.layers[index].moe)
            done = step + 1
        self._run(state, done, len(self._layers) * len(_Step))
        return state.hidden()

    def _python_steps(self, batch: ForwardBatch, state: "_PassState") -> list[int]:
        layers = range(len(self._layers))
        by_kind = {
            _Step.ENTER: [index for index in batch.kind.layer_inputs if index in layers],
            _Step.ATTEND: () if state.activations.attention else layers,
            _Step.EXPERTS: self._without_kernel if batch.experts.is_resident else self._moe_layers,
        }
        return sorted(index * len(_Step) + kind for kind, indices in by_kind.items() for index in indices)

    def _run(self, state: "_PassState", first: int, stop: int) -> None:
        if self._run_steps(ctypes.addressof(self._decoder), ctypes.addressof(state.activations), first, stop):
            raise RuntimeError("the block tables or the routing do not match the pass")

    def _describe(self, spec: LayerSpec) -> _Layer:
        layer = _Layer(
            input_norm=self._norm(spec.input_norm),
            post_attention_norm=self._norm(spec.post_attention_norm),
            qkv=self._matrix(spec.qkv),
            o_proj=self._matrix([spec.o_proj]),
            uses_rope=spec.uses_rope and self.spec.rope is not None,
        )
        if spec.qk_norms:
            layer.q_norm, layer.k_norm = map(self._norm, spec.qk_norms)
        if spec.mlp:
            layer.gate_up = self._matrix(spec.mlp.gate_up)
            layer.down = self._matrix([spec.mlp.down])
            if spec.mlp.output_gate:
                layer.output_gate = self._matrix([spec.mlp.output_gate])
        if spec.moe:
            router = PanelWeights(narrowest(spec.moe.router_weight.detach()), self.spec.embed_tokens.weight.dtype)
            self._owned.append(router)
            layer.router = router.matrix()
            layer.top_k = spec.moe.top_k
            layer.renormalises = spec.moe.renormalises
            layer.experts = resident_weights(spec.moe.experts)
        return layer

    def _norm(self, module: Any) -> _Norm:
        return _Norm(self._in_float32(module.weight).data_ptr(), len(module.weight), module.variance_epsilon)

    def _matrix(self, linears: Sequence[Any]) -> Matrix:
        """The prepacked matrix of linear layers that share an input."""
        linear = linears[0].packed if isinstance(linears[0], SiblingLinear) else linears[0]
        is_joined = isinstance(linear, PackedLinear) and len(linear.widths) == len(linears)
        if not (is_joined and isinstance(linear.packed, PanelWeights)):
            raise NotNative("its linear layers cannot be prepacked")
        return linear.packed.matrix(None if linear.bias is None else self._in_float32(linear.bias))

    def _in_float32(self, weight: torch.Tensor) -> torch.Tensor:
        widened = weight.detach().float()
        self._owned.append(widened)
        return widened


class _PassState:
    """The buffers of one pass, and the steps that Python computes in them. Python sees the model's dtype."""

    def __init__(self, decoder: CpuDecoder, hidden: torch.Tensor, rope: Rope | None, batch: ForwardBatch) -> None:
        spec = decoder.spec
        tokens = batch.num_tokens
        self._batch = batch
        self._dtype = hidden.dtype
        self._heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        self._tensors: dict[str, torch.Tensor] = {}
        self.activations = _Activations(num_tokens=tokens, threads=torch.get_num_threads())
        hidden = hidden.float()
        self._set(
            hidden=hidden,
            qkv=hidden.new_empty(tokens, sum(self._heads), spec.head_dim),
            attended=hidden.new_empty(tokens, spec.num_heads, spec.head_dim),
            normed=torch.empty_like(hidden),
        )
        if self._dtype == torch.bfloat16:
            self._set(rounded_qkv=torch.empty_like(self._tensors["qkv"], dtype=self._dtype))
        if rope is not None:
            self._set(cos=rope[0].float(), sin=rope[1].float())
        if decoder.top_k:
            self._set(
                topk_ids=torch.empty(tokens, decoder.top_k, dtype=torch.long),
                topk_weights=hidden.new_empty(tokens, decoder.top_k),
            )
            if batch.experts.is_resident:
                self._set(expert_outputs=hidden.new_empty(tokens, decoder.top_k, spec.hidden_size))
        if not batch.stops_at_attention and isinstance(attention := batch.bind_attention(), PassAttention):
            self._attention = attention.for_decoder(batch.layers, (tokens, spec.num_kv_heads, spec.head_dim))
            self.activations.attention = self._attention.address
            if batch.kind.keeps_queries:
                shape = len(spec.layers), tokens, spec.num_heads, spec.head_dim
                self._set(queries=hidden.new_empty(shape, dtype=self._dtype))
                batch.current.queries.update(enumerate(self._tensors["queries"].transpose(1, 2)))

    def hidden(self) -> torch.Tensor:
        return self._tensors["hidden"].to(self._dtype)

    def attend(self, index: int) -> None:
        name = "rounded_qkv" if self._dtype == torch.bfloat16 else "qkv"
        qkv = self._tensors[name]
        queries, keys, values = qkv.transpose(0, 1)[None].split_with_sizes(self._heads, dim=1)
        attended = self._batch.attend(index, queries, keys, values)
        self._set(attended=attended.float().contiguous())
        self._set(**{name: torch.empty_like(qkv)})  # a method may keep the queries

    def run_experts(self, moe: MoeSpec | None) -> None:
        assert moe is not None
        # Copies, since a method may keep them.
        hidden = self._tensors["normed"].to(self._dtype, copy=True)
        topk_ids = self._tensors["topk_ids"].clone()
        topk_weights = self._tensors["topk_weights"].clone()
        self._set(expert_outputs=self._batch.experts.run(moe.index, hidden, topk_ids, topk_weights).outputs.float())

    def _set(self, **tensors: torch.Tensor) -> None:
        self._tensors |= tensors
        for name, tensor in tensors.items():
            setattr(self.activations, name, tensor.data_ptr())
