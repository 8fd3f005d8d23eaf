"""A model as planning sees it: its settings, its resolved revision and its config.json. Imports no torch."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from harness.core.digest import digest, file_digest
from harness.core.errors import UserError, require

_HASHED_WHOLE_BYTES = 32 << 20
_MODEL_FILE_SUFFIXES = {".json", ".safetensors", ".jinja", ".model", ".txt", ".py"}

# Architectures that our engine cannot run, by the `model_type` of the model or of the text model inside it.
# Each reason completes "<model_type> models are not supported: ".
UNSUPPORTED_ARCHITECTURES: dict[str, str] = {}


@dataclass
class ModelConfig:
    id: str = "???"
    revision: str | None = None
    random_weights: bool = False
    trust_remote_code: bool = False
    tokenizer: str | None = None  # a hub id or folder; the model's own by default
    chat_template: str | None = None  # Jinja; replaces the tokenizer's
    template_date: str = "2025-01-01"  # "today", for chat templates that print it
    overrides: dict[str, Any] = field(default_factory=dict)  # replaces keys of config.json


@dataclass(frozen=True)
class ModelFacts:
    revision: str  # a hub commit, or a fingerprint of a folder
    config: dict[str, Any]

    def _first(self, *keys: str) -> Any:
        return next((self.config[key] for key in keys if self.config.get(key)), None)

    @property
    def layers(self) -> int | None:
        return self._first("num_hidden_layers", "n_layers", "n_layer")

    @property
    def experts(self) -> int:
        """Routed experts in one layer; 0 for a dense model."""
        return self._first("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts") or 0


class ModelUnreachable(UserError):
    """The hub gave no config.json. A dry run goes on without it."""


def resolve_model(model: ModelConfig) -> ModelFacts:
    """Pins the revision and reads config.json, without fetching weights."""
    revision, config = _resolve(model.id, model.revision)
    return ModelFacts(revision, config | model.overrides)


def require_supported_architecture(facts: ModelFacts) -> None:
    """Refuses, from config.json alone, a model that our engine cannot run."""
    for config in (facts.config, facts.config.get("text_config") or {}):
        reason = UNSUPPORTED_ARCHITECTURES.get(config.get("model_type", ""))
        require(reason is None, f"{config.get('model_type')} models are not supported: {reason}")


def _resolve(model_id: str, revision: str | None) -> tuple[str, dict[str, Any]]:
    folder = Path(model_id).expanduser()
    if folder.is_dir():
        require((folder / "config.json").is_file(), f"model folder {model_id} has no config.json")
        return folder_fingerprint(folder), _read_config(folder / "config.json")
    require(not model_id.startswith(("/", ".", "~")), f"model folder {model_id} does not exist")
    found = _hub_config(model_id, revision)
    if isinstance(found, str):
        raise ModelUnreachable(f"cannot get model '{model_id}' from the hub: {found}")
    return found.parent.name, _read_config(found)


@cache
def _hub_config(model_id: str, revision: str | None) -> Path | str:
    """The cached config.json, or why there is none. Failures are kept too, so that a grid asks once."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model_id, "config.json", revision=revision))
    except (OSError, ValueError) as error:
        return str(error).strip().splitlines()[0]


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from error


def folder_fingerprint(folder: Path) -> str:
    """Small files count by content; weights, too large to read at every plan, by size and time."""
    files = {}
    for path in folder.iterdir():
        if path.is_file() and path.suffix in _MODEL_FILE_SUFFIXES:
            stat = path.stat()
            small = stat.st_size <= _HASHED_WHOLE_BYTES
            files[path.name] = _small_file_digest(path, stat.st_ctime_ns) if small else (stat.st_size, stat.st_mtime_ns)
    return f"local-{digest(files)[:16]}"


@cache
def _small_file_digest(path: Path, _changed_ns: int) -> str:
    return file_digest(path)
