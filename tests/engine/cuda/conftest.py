from importlib.util import find_spec

import numpy as np
import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["*"]  # Triton exists only for Linux


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """The interpreter sets Triton's language up again at each call of a helper, which takes most of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    stock = InterpretedFunction.__call__

    def call(function, *arguments, **named):
        if function.fn.__module__.startswith("harness."):
            return function.rewrite()(*arguments, **named)
        return stock(function, *arguments, **named)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def interpreter_with_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as 16-bit integers. It multiplies those, and it truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock_dot, stock_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def dot(builder, left, right, *others):
        return stock_dot(builder, widened(left), widened(right), *others)

    def cast(builder, source, wanted):
        if wanted.scalar != tl.bfloat16:
            return stock_cast(builder, source, wanted)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
