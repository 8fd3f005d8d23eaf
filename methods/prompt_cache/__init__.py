"""Prompt Cache: reusable text is encoded once, with or without the Prompt Markup Language."""

from methods.prompt_cache.dataset import Pml
from methods.prompt_cache.method import PromptCache
from methods.prompt_cache.pml.markup import escape
from methods.prompt_cache.session import Reply, Session

__all__ = ["Pml", "PromptCache", "Reply", "Session", "escape"]
