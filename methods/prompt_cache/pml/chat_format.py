"""The strings that role tags stand for, read off the model's own chat template."""

from collections.abc import Callable, Sequence
from functools import cached_property

from jinja2 import TemplateError

from harness.core.errors import UserError, require
from methods.prompt_cache.pml.markup import Role

# (role, text) turns, and whether to open the assistant's turn after them.
RenderChat = Callable[[Sequence[tuple[str, str]], bool], str]
_MARK = "\ue000"  # a private-use character, which stands in for each turn's text


class ChatFormat:
    def __init__(self, render: RenderChat) -> None:
        self._render = render

    def spell(self, role: Role) -> str:
        try:
            return (self._system_tags if role.tag in ("<system>", "</system>") else self._other_tags)[role.tag]
        except (TemplateError, UserError) as error:
            raise UserError(f"{role.where}: this model has no format for {role.tag}: {error}") from error

    def _around(self, *roles: str) -> list[str]:
        """What the template writes before, between and after these turns."""
        parts = self._render([(role, _MARK) for role in roles], roles[-1] == "user").split(_MARK)
        require(len(parts) == len(roles) + 1, "its chat template drops or repeats a turn")
        return parts

    @cached_property
    def _other_tags(self) -> dict[str, str]:
        start, end_of_user = self._around("user")
        _, before_reply, between, _ = self._around("user", "assistant", "user")
        opening = between.removeprefix(self._around("user", "assistant")[2])
        # Where the template has no opening that serves every user turn, the tag before the turn opens it.
        if not all(part.endswith(opening) for part in (start, self._end_of_system or opening)):
            opening = ""
        return {
            "<system/>": start.removesuffix(opening),
            "<user>": opening,
            "</user>": end_of_user,
            "<assistant>": before_reply[len(end_of_user) :] if before_reply.startswith(end_of_user) else "",
            "</assistant>": between.removesuffix(opening),
        }

    @cached_property
    def _system_tags(self) -> dict[str, str]:
        start, end, _ = self._around("system", "user")
        return {"<system>": start, "</system>": end.removesuffix(self._other_tags["<user>"])}

    @property
    def _end_of_system(self) -> str | None:
        try:
            return self._around("system", "user")[1]
        except (TemplateError, UserError):
            return None
