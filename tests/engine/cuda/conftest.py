from importlib.util import find_spec

import pytest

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
