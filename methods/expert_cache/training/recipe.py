"""How a predictor is trained."""

from dataclasses import dataclass, field
from math import inf

from harness.core.errors import require

LOSSES = ("cross_entropy", "l1")
TARGETS = ("chosen", "shares")


@dataclass(frozen=True)
class Recipe:
    width: int = field(default=1024, metadata={"help": "of both hidden layers"})
    dropout: float = field(default=0.5, metadata={"help": "after each hidden layer"})
    learning_rate: float = field(default=0.001, metadata={"help": "Adam's"})
    batch_size: int = field(default=8192, metadata={"help": "tokens in a step"})
    max_epochs: int = field(default=400, metadata={"help": "training stops sooner once the held-out loss settles"})
    loss: str = field(default="cross_entropy", metadata={"help": "between the scores and the target"})
    target: str = field(default="chosen", metadata={"help": "which experts were chosen, or the router's weights"})
    seed: int = field(default=0, metadata={"help": "of the split and the initial weights"})

    def validate(self) -> None:
        require(
            min(self.width, self.batch_size, self.max_epochs) > 0,
            "--width, --batch-size and --max-epochs must be at least 1",
        )
        require(0 <= self.dropout < 1, f"--dropout must be from 0 to below 1, not {self.dropout}")
        require(0 < self.learning_rate < inf, f"--learning-rate must be above 0, not {self.learning_rate}")
        require(0 <= self.seed < 2**63, f"--seed must be from 0 to 2^63 - 1, not {self.seed}")
