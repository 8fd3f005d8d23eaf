"""Reads a model's config, tokenizer and weights, from the hub or a folder."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub import HfApi, snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import cached_file, logging

from harness.core.digest import derived_seed
from harness.core.errors import UserError, require
from harness.core.models import ModelConfig
from harness.engine.device import Device

_CHECKPOINT_NAMES = ("model.safetensors", "model.safetensors.index.json")


class ModelSource:
    def __init__(self, settings: ModelConfig, dtype: str = "float32") -> None:
        self.settings = settings
        self.dtype: torch.dtype = getattr(torch, dtype)
        folder = Path(settings.id).expanduser()
        self._is_local = folder.is_dir()
        self._location = str(folder) if self._is_local else settings.id
        self._revision = None if self._is_local else settings.revision

    @cached_property
    def config(self) -> Any:
        with self._explained("config"):
            config = AutoConfig.from_pretrained(self._location, **self._options)
            if self.settings.overrides:
                config = type(config).from_dict(config.to_diff_dict() | self.settings.overrides)
        return config

    @cached_property
    def tokenizer(self) -> Any:
        options = self._options | ({"revision": None} if self.settings.tokenizer else {})
        with self._explained("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.settings.tokenizer or self._location, **options)
        tokenizer.chat_template = self.settings.chat_template or tokenizer.chat_template
        return tokenizer

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens at which `transformers.generate` would stop."""
        try:
            generation = GenerationConfig.from_pretrained(self._location, revision=self._revision)
        except OSError:
            generation = GenerationConfig.from_model_config(self.config)
        ends = generation.eos_token_id if generation.eos_token_id is not None else self.tokenizer.eos_token_id
        return frozenset([ends] if isinstance(ends, int) else ends or ())

    def checkpoint_folder(self) -> Path:
        """The folder with the safetensors files, downloaded if need be."""
        if self._is_local:
            return Path(self._location)
        with self._explained("weights"):
            patterns = ["model*.safetensors", "model.safetensors.index.json"]
            return Path(snapshot_download(self._location, revision=self._weights_revision, allow_patterns=patterns))

    def load(self, device: Device) -> PreTrainedModel:
        """The whole model, resident."""
        if self.settings.random_weights:
            require(len(device.gpus) < 2, "model.random_weights cannot span several GPUs")
            return self.fill_randomly(self.skeleton(), device)
        return self.from_pretrained(device_map="auto" if len(device.gpus) > 1 else {"": device.torch})

    def from_pretrained(self, **options: Any) -> PreTrainedModel:
        options |= {"config": deepcopy(self.config), "dtype": self.dtype, "output_loading_info": True}
        with self._explained("weights"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self._location, use_safetensors=True, **self._options | {"revision": self._weights_revision}, **options
            )
        # transformers would fill them at random and carry on.
        missing = sorted(report["missing_keys"])
        require(not missing, f"the checkpoint of {self.settings.id} lacks {len(missing)} weights: {missing[:3]}")
        return model.eval()

    def skeleton(self) -> PreTrainedModel:
        """The model with real buffers and its parameters on the meta device."""
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(
                deepcopy(self.config), dtype=self.dtype, trust_remote_code=self.settings.trust_remote_code
            )
        return model.eval()

    def fill_randomly(
        self, model: PreTrainedModel, device: Device, skip: Callable[[str], bool] = lambda name: False
    ) -> PreTrainedModel:
        """Gives a skeleton its random weights and moves it to the device. Skipped parameters stay on `meta`."""

        def fill(name: str, shape: torch.Size) -> None:
            owner, _, attribute = name.rpartition(".")
            weight = torch.nn.Parameter(self.random_weight(name, shape).to(device.torch), requires_grad=False)
            setattr(model.get_submodule(owner), attribute, weight)

        shapes = {name: weight.shape for name, weight in model.named_parameters() if not skip(name)}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, shapes, shapes.values()))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device.torch))
        model.tie_weights()
        return model

    def random_weight(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """A parameter's value under `model.random_weights`. It depends on the name alone, so all loaders agree."""
        if len(shape) < 2 or name.endswith("bias"):
            return torch.full(tuple(shape), float(name.endswith("weight")), dtype=self.dtype)
        generator = torch.Generator().manual_seed(derived_seed(name))
        spread = getattr(self.config, "initializer_range", None) or 0.02
        # Rounded as the checkpoint's are, since the CPU keeps such weights in fewer bytes.
        stored = getattr(self.config, "dtype", None) or torch.float32
        return torch.empty(tuple(shape)).normal_(std=spread, generator=generator).to(stored).to(self.dtype)

    @cached_property
    def _weights_revision(self) -> str | None:
        """We read no pickle. For a repository that has nothing else, the hub keeps a conversion in a pull request."""
        if self._is_local:
            return None
        listing = {"revision": self._revision, "_raise_exceptions_for_missing_entries": False}
        if any(cached_file(self._location, name, **listing) for name in _CHECKPOINT_NAMES):
            return self._revision
        hub = HfApi()
        pinned = hub.model_info(self._location, revision=self._revision).sha
        for request in hub.get_repo_discussions(self._location, author="SFconvertbot", discussion_type="pull_request"):
            converted, parent, *_ = hub.list_repo_commits(self._location, revision=request.git_reference)
            if parent.commit_id == pinned:
                return converted.commit_id
        raise OSError("it has no safetensors weights: convert them, and give their folder instead")

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self._revision, "trust_remote_code": self.settings.trust_remote_code}

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        logging.disable_progress_bar()
        try:
            yield
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            if "trust_remote_code" in str(error):
                cause = "it needs code from its repository: set model.trust_remote_code=true if you trust that"
            raise UserError(f"cannot load the {what} of {self.settings.id}: {cause}") from error
