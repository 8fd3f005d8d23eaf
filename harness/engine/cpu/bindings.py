"""Loads the kernels of the matrix products and copies. Without them, torch does their work."""

import sys
from collections.abc import Callable
from functools import cache

from harness.core.errors import UserError
from harness.core.native import has_openmp, load_library


@cache
def kernel(
    source: str, name: str, argument_types: tuple[type, ...], result_type: type | None = None
) -> Callable | None:
    try:
        if not has_openmp():  # they would run on one thread, and torch's run on all
            return None
        function = getattr(load_library(source), name)
    except UserError as error:
        print(f"note: running more slowly without kernels/{source}: {error}", file=sys.stderr)
        return None
    function.argtypes = argument_types
    function.restype = result_type
    return function
