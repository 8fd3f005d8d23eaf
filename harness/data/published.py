"""What the published data sets share: finding their files, choosing samples, and identity."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from harness.core.dataset import Loaded, Sample, Scalar
from harness.core.errors import UserError, require
from harness.core.hub import Repository
from harness.data.pinned import PinnedFile
from harness.data.rows import SUFFIXES
from harness.data.scoring import Rescorable
from harness.data.selection import samples_digest, take

Groups = Iterator[Sequence[Sample]]


@dataclass(frozen=True)
class Source:
    """One file of a data set."""

    remote: str  # its name where it is published
    also: tuple[str, ...] = ()  # its other names in a local folder; one without a suffix takes any that is read

    def find(self, folder: Path) -> Path:
        spelt = [[name] if Path(name).suffix else [name + suffix for suffix in SUFFIXES] for name in self.also]
        names = [*chain.from_iterable(spelt), self.remote, Path(self.remote).name]
        found = next((folder / name for name in names if (folder / name).is_file()), None)
        if found is None:
            raise UserError(f"{folder} has no {' or '.join(dict.fromkeys([names[0], names[-1]]))}")
        return found


@dataclass
class Published(Rescorable):
    """Read from `dataset.path`, else from its folder under HARNESS_DATA, else from where it is published."""

    version: ClassVar[int] = 1  # raised when the same rows come to give other samples or scores
    default_limit: ClassVar[int | None] = None
    other_folders: ClassVar[tuple[str, ...]] = ()  # under HARNESS_DATA, after the one of its own name
    skip_counts: ClassVar[tuple[str, ...]] = ()  # reported even when 0

    path: str | None = None
    shuffle: bool = False

    def sources(self) -> list[Source]:
        """A `dataset.path` that is a file stands for the first, and the others lie beside it."""
        raise NotImplementedError

    def groups(self, files: list[Path], skipped: Counter[str]) -> Groups:
        """The samples of each row, which stay together and in order."""
        raise NotImplementedError

    def origin(self) -> str:
        """Names the published content exactly."""
        raise NotImplementedError

    def download(self, source: Source) -> Path:
        raise NotImplementedError

    def other_content(self) -> dict[str, Scalar]:
        """Whatever else the samples are made from, named by content. It is recorded too."""
        return {}

    def validate(self) -> None:
        self._local_files()

    def knobs(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def identity(self, limit: int | None, seed: int) -> dict[str, Any]:
        draw = {"limit": limit or self.default_limit, "seed": seed if self.shuffle else None}
        common = {"version": self.version, **self.other_content()}
        if files := self._local_files():
            settings = (self, draw, common)
            return common | {"samples": samples_digest(settings, files, lambda: self._read(files, limit, seed))}
        knobs = {key: value for key, value in self.knobs().items() if key != "revision"}
        return knobs | common | draw | {"origin": self.origin()}

    def load(self, limit: int | None, seed: int, tokenizer: Any) -> Loaded:
        local = self._local_files()
        loaded = self._read(local or [self.download(source) for source in self.sources()], limit, seed)
        origin = "local" if local else self.origin()
        return Loaded(loaded.samples, {"data_source": origin, **self.other_content(), **loaded.figures})

    def local_path(self) -> Path | None:
        if self.path:
            path = Path(self.path).expanduser()
            require(path.exists(), f"dataset.path {self.path} does not exist")
            return path
        if not (root := os.environ.get("HARNESS_DATA")):
            return None
        require(Path(root).expanduser().is_dir(), f"HARNESS_DATA is {root}, which is not a folder")
        folders = (Path(root, name).expanduser() for name in (self.name, *self.other_folders))
        return next(filter(Path.is_dir, folders), None)

    def _local_files(self) -> list[Path]:
        path = self.local_path()
        if path is None:
            return []
        if path.is_dir():
            return [source.find(path) for source in self.sources()]
        return [path, *(source.find(path.parent) for source in self.sources()[1:])]

    def _read(self, files: list[Path], limit: int | None, seed: int) -> Loaded:
        limit = limit or self.default_limit
        skipped = Counter(dict.fromkeys(self.skip_counts, 0))
        groups = self.groups(files, skipped)
        chosen = islice(chain.from_iterable(take(groups, limit, seed) if self.shuffle else groups), limit)
        samples: dict[str, Sample] = {}
        for sample in chosen:
            unique = sample.id if sample.id not in samples else f"{sample.id}#{len(samples)}"
            samples[unique] = replace(sample, id=unique)
        require(samples, f"{files[0]} has no rows that dataset={self.name} can use")
        return Loaded(list(samples.values()), dict(skipped))


@dataclass
class OnHub(Published):
    repo: ClassVar[str]

    revision: str | None = None

    def validate(self) -> None:
        super().validate()
        local = self.local_path()
        require(not (self.revision and local), f"dataset.revision is for the hub, but the data is read from {local}")

    def origin(self) -> str:
        # Kept, so that workers read what was planned even if the repository moves on.
        self.revision = Repository.at(self.repo, "dataset", self.revision).commit
        return f"{self.repo}@{self.revision}"

    def download(self, source: Source) -> Path:
        return Repository.at(self.repo, "dataset", self.revision).file(source.remote)


@dataclass
class AtAddress(Published):
    """For a data set whose authors publish one file in a code repository."""

    file: ClassVar[PinnedFile]

    def origin(self) -> str:
        return self.file.url

    def download(self, source: Source) -> Path:
        return self.file.fetch()
