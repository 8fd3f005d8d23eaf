"""What the runner needs of whatever generates the text."""

from collections.abc import Sequence

from harness.core.request import Completion, Request


class Backend:
    def warm_up(self, requests: Sequence[Request]) -> None:
        """Runs something like these requests, so that first-call costs fall outside the times."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forgets all that earlier requests left. Called before each repeat."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Runs the requests together, and returns their completions in the same order."""
        raise NotImplementedError
