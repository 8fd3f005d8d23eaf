"""An expert cache with prefetch (ProMoE, arXiv 2410.22134). docs/methods/expert_cache.md is its manual."""

from methods.expert_cache.knobs import ExpertCache

__all__ = ["ExpertCache"]
