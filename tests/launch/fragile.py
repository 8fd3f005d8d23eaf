"""A plugin method that goes wrong on chosen samples."""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

import harness


@harness.register
@dataclass
class Fragile(harness.Method):
    """Keeps every entry, or fails to."""

    name = "fragile"
    seams = frozenset({harness.Seam.KEEP})
    fault: str = "none"
    places: list[int] = field(default_factory=list)

    def start(self, job):
        import torch

        from harness.engine import Keeper

        notes, knobs = Path(os.environ["SCRIPTED_NOTES"]), self
        with (notes / "runs").open("a") as file:
            file.write(f"{self.fault} {os.getpid()}\n")
        lengths = {len(request.prompt) for place, request in enumerate(job.requests) if place in self.places}

        class Faulty(Keeper):
            def keep(self, view):
                heads, count, _ = view.keys.shape
                fault = knobs.fault if count in lengths and not (notes / "mended").exists() else "none"
                if fault == "memory":
                    torch.empty(1 << 50)
                if fault == "killed":  # as the system does it, which also counts the kill
                    (notes / "vmstat").write_text(f"oom_kill {len((notes / 'runs').read_text())}\n")
                    os.kill(os.getpid(), signal.SIGKILL)
                return torch.full((heads, 9), -1) if fault == "hook" else torch.arange(count).expand(heads, -1)

            def close(self):
                if knobs.fault == "patch":
                    hook.remove()

        if self.fault == "patch":
            hook = job.engine.model.register_forward_hook(lambda *_: None)
        return Faulty()
