"""The CUDA back end on meta tensors, which shows every operation at real shapes and computes nothing."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from harness.engine.cuda.attention import PagedAttention
from tests.support.cuda import HOST_READS, InterpretedGpu, Watcher

_aten = torch.ops.aten
_MOST_FOLLOWED = 1 << 22  # numbers in a tensor
_RANKINGS = {_aten.topk.default, _aten.sort.default, _aten.sort.stable}


class MetaGpu(InterpretedGpu):
    def __init__(self, *_):
        super().__init__()
        self.torch, self.processors = torch.device("meta"), 132
        self.gpus = [self.torch]

    def host_tensor(self, shape, dtype):
        return torch.empty(tuple(shape), dtype=dtype, device="meta")

    def attention(self, shapes, dtype, layers):
        attention = PagedAttention(shapes, dtype, layers, self.processors, self.has_flash)
        attention.prepare = lambda packing: None
        return attention


class Trace(Watcher):
    """Counts what would reach a GPU.

    So that the host has something to read, integers and booleans get stand-in values. They are true where they come
    from the host. Where they come from floats, rankings keep the given order, nothing is NaN, and all else is 1.
    """

    def __init__(self):
        super().__init__()
        self._values = WeakIdKeyDictionary()
        self.clear()

    def clear(self):
        self.kernels, self.shapes = Counter(), set()
        self.reads = self.blocking_uploads = 0

    def launch(self, kernel, _grid, *_arguments, **_constants):
        self.kernels[kernel.fn.__name__] += 1

    def __torch_dispatch__(self, operation, _types, arguments=(), named=None):
        named = named or {}
        given = [leaf for leaf in tree_leaves((arguments, named)) if isinstance(leaf, torch.Tensor)]
        is_on_device = any(each.is_meta for each in given)
        if operation in (_aten.allclose.default, _aten.equal.default) and is_on_device:
            self.reads += 1
            return True
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode leaves such operations whole
                return operation.decompose(*arguments, **named)
        if is_on_device and (operation in HOST_READS or str(named.get("device")) == "cpu"):
            self.reads += 1
            made = self._on_host(operation, arguments, named)
            return made if operation == _aten._to_copy.default else tree_map(self._on_device, made)
        made = operation(*arguments, **named)
        results = [each for each in tree_leaves(made) if isinstance(each, torch.Tensor) and each.is_meta]
        if results:
            self._count(operation, named, given, results)
            self._follow(operation, arguments, named, given, results)
        return made

    def _count(self, operation, named, given, results):
        self.shapes |= {tuple(each.shape) for each in results}
        if not operation.is_view and "empty" not in operation.__name__:
            self.kernels[operation.__name__] += 1
        if operation == _aten._to_copy.default and not given[0].is_meta and not named.get("non_blocking"):
            self.blocking_uploads += 1

    def _follow(self, operation, arguments, named, given, results):
        """Gives stand-in values to the results that are not floats."""
        if any(each.numel() > _MOST_FOLLOWED for each in results) or all(each.is_floating_point() for each in results):
            return
        if operation in _RANKINGS and given[0].is_floating_point():
            self._values[results[1]] = torch.arange(results[1].shape[-1]).expand(results[1].shape).contiguous()
        elif "empty" in operation.__name__ or any(each.is_floating_point() for each in given):
            for each in results:
                self._values[each] = torch.full(each.shape, operation != _aten.isnan.default, dtype=each.dtype)
        elif all(each.numel() <= _MOST_FOLLOWED for each in given):
            self._values.update(zip(results, tree_leaves(self._on_host(operation, arguments, named)), strict=True))

    def _on_host(self, operation, arguments, named):
        def value(leaf):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta:
                return self._values[leaf] if leaf in self._values else torch.ones(leaf.shape, dtype=leaf.dtype)
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

        return operation(*tree_map(value, arguments), **tree_map(value, named))

    def _on_device(self, made):
        if not isinstance(made, torch.Tensor):
            return made
        self._values[(on_device := made.to("meta"))] = made
        return on_device
