"""The operating systems that harness runs on."""

import sys

from harness.core.errors import require


def require_supported_system() -> None:
    require(
        sys.platform != "win32",
        "Windows is not supported: run harness under WSL (https://learn.microsoft.com/windows/wsl/install)",
    )
