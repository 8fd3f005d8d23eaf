"""A user's own prompts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.core import registry
from harness.core.dataset import Loaded, Sample
from harness.core.errors import UserError, require, require_choice
from harness.data.rows import Row, read_rows
from harness.data.scoring import Rescorable
from harness.data.selection import samples_digest, take

_USUAL_NAMES = {
    "context": ("context",),
    "answers": ("answers", "answer"),
    "id": ("id",),
    "category": ("category",),
}


@registry.register
@dataclass
class File(Rescorable):
    """Your own JSON Lines, JSON, CSV, Parquet or text file."""

    name = "file"

    path: str | None = None
    prompt_column: str = "prompt"
    # auto: the column of the usual name, if there is one. null: none.
    context_column: str | None = "auto"
    answers_column: str | None = "auto"
    id_column: str | None = "auto"
    category_column: str | None = "auto"
    scorer: str | None = None  # f1 where there are answers
    chat: bool = True
    shuffle: bool = False

    def validate(self) -> None:
        require(self.path, "dataset=file needs dataset.path=FILE")
        if self.scorer is not None:
            require_choice("scorer", self.scorer, registry.scorers())
        self.identity(1, 0)

    def knobs(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, "auto")}

    def identity(self, limit: int | None, seed: int) -> dict[str, Any]:
        file = Path(self.path or "").expanduser()
        settings = (self, limit, self.shuffle and seed)
        return {"samples": samples_digest(settings, [file] if file.exists() else [], lambda: self._load(limit, seed))}

    def load(self, limit: int | None, seed: int, tokenizer: Any) -> Loaded:
        return self._load(limit, seed)

    def _load(self, limit: int | None, seed: int) -> Loaded:
        samples = take(self._samples(), limit, seed if self.shuffle else None)
        scored = Counter(bool(sample.answers) for sample in samples)
        return Loaded(samples, {"unscored_rows": scored[False]} if len(scored) == 2 else {})

    def _column(self, row: Row, role: str) -> str | None:
        chosen = getattr(self, f"{role}_column")
        return next(filter(row.has, _USUAL_NAMES[role]), None) if chosen == "auto" else chosen

    def _optional_text(self, row: Row, role: str) -> str:
        column = self._column(row, role)
        return row.text(column, empty=True).rstrip() if column else ""

    def _samples(self) -> Iterator[Sample]:
        first_seen: dict[str, str] = {}
        for index, row in enumerate(read_rows(self.path or "", [self.prompt_column])):
            sample_id = self._optional_text(row, "id").strip() or str(index)
            if sample_id in first_seen:
                cause = f"the id '{sample_id}' is also that of {first_seen[sample_id]}"
                raise row.error(f"{cause}; dataset.id_column=null numbers the rows")
            first_seen[sample_id] = row.where
            answers_column = self._column(row, "answers")
            if self.scorer and not answers_column:
                raise UserError(f"{row.where}: no column 'answers' to score against: set dataset.answers_column")
            answers = tuple(filter(None, map(str.strip, row.texts(answers_column)))) if answers_column else ()
            context = self._optional_text(row, "context")
            yield Sample(
                id=sample_id,
                context=f"{context}\n\n" if context else "",
                question=row.text(self.prompt_column),
                chat=self.chat,
                answers=answers,
                category=self._optional_text(row, "category").strip() or None,
                meta={"scorer": self.scorer or "f1"} if answers else {},
            )
