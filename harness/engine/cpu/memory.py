"""How much memory the process holds for itself. Mapped files, such as a checkpoint's, do not count."""

import ctypes
import os
import sys

import psutil


class _Usage(ctypes.Structure):
    """macOS's rusage_info_v0."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_and_counts", ctypes.c_uint64 * 5),
        ("wired_size", ctypes.c_uint64),
        ("resident_size", ctypes.c_uint64),
        ("phys_footprint", ctypes.c_uint64),
        ("start_and_exit", ctypes.c_uint64 * 2),
    )


def private_bytes(process: psutil.Process) -> int:
    if sys.platform == "darwin":
        # psutil has no count of shared memory there. The footprint is what Activity Monitor shows as memory.
        usage = _Usage()
        ctypes.CDLL(None).proc_pid_rusage(os.getpid(), 0, ctypes.byref(usage))
        return usage.phys_footprint
    memory = process.memory_info()
    return memory.rss - memory.shared
