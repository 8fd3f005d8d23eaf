"""The CUDA back end without a GPU: on CPU tensors under Triton's interpreter. Where there is a GPU, it is used."""

import os
from functools import cache

import torch
import torch.nn.functional as F

from harness.core.models import ModelConfig
from harness.engine import CpuDevice, CudaDevice, Device, Engine, ModelSource
from harness.engine.cuda.attention import PagedAttention

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _flash_on_the_cpu():
    """torch has this operator only for GPUs. The stand-in refuses what the real one does."""

    def flash(queries, keys, values, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        assert is_causal and queries.dtype in (torch.float16, torch.bfloat16) and queries.shape[3] % 8 == 0
        assert all(part.stride(3) == 1 and part.shape[3] == queries.shape[3] for part in (queries, keys, values))
        count, length = queries.shape[2], keys.shape[2]
        seen = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        mixed = F.scaled_dot_product_attention(queries, keys, values, seen, scale=scale, enable_gqa=True)
        unused = torch.empty(0)
        return mixed, unused, unused, unused, count, length, unused, unused, unused

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
    return library


class InterpretedGpu(CudaDevice):
    now, fence, copy_lane, host_tensor = Device.now, Device.fence, Device.copy_lane, Device.host_tensor
    release, peak_memory = Device.trim_heap, CpuDevice.peak_memory

    def __init__(self):
        Device.__init__(self, "cuda")
        self.processors, self.has_flash = 2, True
        _flash_on_the_cpu()

    def attention(self, shapes, dtype, layers):
        """Unchecked, so that a fault fails the test and is not hidden by the fallback."""
        return PagedAttention(shapes, dtype, layers, self.processors, self.has_flash)


def cuda_device():
    return InterpretedGpu() if IS_INTERPRETED else Device("cuda")


def cuda_engine(model, dtype="float32", loader=None, **settings):
    return Engine(ModelSource(ModelConfig(str(model), **settings), dtype), cuda_device(), loader)
