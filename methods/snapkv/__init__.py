"""SnapKV: the prompt's last tokens vote on which KV entries to keep."""

from methods.snapkv.knobs import SnapKV

__all__ = ["SnapKV"]
