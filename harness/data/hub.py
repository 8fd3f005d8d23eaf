"""Files of data sets that are not on this machine: those on the hub, and those at a fixed address."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.core.digest import digest, file_digest
from harness.core.errors import UserError, require
from harness.core.paths import user_cache

_TIMEOUT_S = 60


class DatasetUnreachable(UserError):
    """A data set's source gave no answer. A dry run goes on without it."""


def hub_commit(repo: str, revision: str | None) -> str:
    """The commit that `revision` names now or, offline, named when it was last asked."""
    commit, failure = _ask_hub(repo, revision)
    if failure:
        raise _unreachable(repo, failure)
    return commit


@cache
def _ask_hub(repo: str, revision: str | None) -> tuple[str, Exception | None]:
    """Failures are kept too, so that a grid asks once."""
    from huggingface_hub import errors, resolve_revision

    try:
        return resolve_revision(repo, repo_type="dataset", revision=revision).resolved, None
    except errors.RevisionNotFoundError as error:
        raise UserError(f"data set {repo} has no revision '{revision}'") from error
    except (OSError, errors.HTTPError, errors.RevisionResolutionError) as error:
        return "", error


def hub_file(repo: str, commit: str, name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, repo_type="dataset", revision=commit))
    except (OSError, errors.HTTPError) as error:
        raise _unreachable(f"{repo}/{name}", error) from error


def _unreachable(what: str, error: Exception) -> DatasetUnreachable:
    cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0]
    return DatasetUnreachable(f"cannot get {what} from the hub; dataset.path reads a local copy: {cause}")


@dataclass(frozen=True)
class PinnedFile:
    """A file at an address that names a commit. It is downloaded once, into the user's cache."""

    url: str
    sha256: str | None
    offline_key: str = "dataset.path"  # the key that names a local copy

    def fetch(self) -> Path:
        path = user_cache("datasets") / f"{digest(self.url)[:16]}-{self.url.rpartition('/')[2]}"
        if not (path.is_file() and self.sha256 in (None, file_digest(path))):
            content = self._download()
            found = hashlib.sha256(content).hexdigest()
            require(self.sha256 in (None, found), f"{self.url} has the checksum {found}, not {self.sha256}")
            partial = path.with_suffix(f".{os.urandom(8).hex()}")
            partial.write_bytes(content)
            partial.replace(path)
        return path

    def _download(self) -> bytes:
        from http.client import HTTPException
        from urllib.request import urlopen

        from huggingface_hub import is_offline_mode

        try:
            if is_offline_mode():
                raise ConnectionError("HF_HUB_OFFLINE is set")
            with urlopen(self.url, timeout=_TIMEOUT_S) as response:
                return bytes(response.read())
        except (OSError, HTTPException) as error:
            hint = f"{self.offline_key} reads a local copy"
            raise DatasetUnreachable(f"cannot download {self.url}; {hint}: {error}") from error
