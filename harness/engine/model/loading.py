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
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

from harness.core.digest import derived_seed, digest
from harness.core.errors import UserError, require
from harness.core.models import ModelConfig, ModelParts
from harness.core.pretrained.architectures import is_wrapper
from harness.core.pretrained.files import ModelFiles
from harness.engine.device import Device
from harness.engine.model import lora
from harness.engine.model.checkpoint import Checkpoint, move_buffers

# Where multimodal checkpoints, old and new, keep the weights of their text model.
_TEXT_MODEL_KEYS = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.",
    r"^model\.(?:language|text)_model\.": "model.",
    r"^language_model\.": "model.",
}
_EXPANDED_QUANTISATIONS = ("mxfp4", "fp8")  # their own kernels would bypass the engine's experts


class ModelSource:
    """A model's config, tokenizer and weights, each read when it is first needed.

    `settings` are the `model.*` keys, and `dtype` is the name of the torch dtype in which the model computes.
    """

    def __init__(self, settings: ModelConfig, dtype: str = "float32") -> None:
        self.settings = settings
        self.dtype: torch.dtype = getattr(torch, dtype)

    @cached_property
    def parts(self) -> ModelParts:
        return ModelParts(self.settings)

    @cached_property
    def fingerprint(self) -> str:
        """Names all that decides the KV of given tokens: the weights, the edited config and the dtype."""
        facts = self.parts.facts
        return digest([facts.weights_id, facts.config, self.settings.random_weights, str(self.dtype)])

    @cached_property
    def config(self) -> Any:
        """Of a multimodal model, that of its text model."""
        with self._explained("config"):
            config = self._from_files(AutoConfig, self.parts.base)
            if self.settings.overrides:
                config = type(config).from_dict(deepcopy(self.parts.config), name_or_path=config.name_or_path)
        if is_wrapper(self.parts.config):
            config = _text_config(config)
        quantisation = getattr(config, "quantization_config", None)
        if isinstance(quantisation, dict) and quantisation.get("quant_method") in _EXPANDED_QUANTISATIONS:
            quantisation["dequantize"] = True
        return config

    @cached_property
    def tokenizer(self) -> Any:
        with self._explained("tokenizer"):
            tokenizer = self._from_files(AutoTokenizer, self.parts.tokenizer_files)
        tokenizer.chat_template = self.settings.chat_template or tokenizer.chat_template or self.parts.chat_template
        return tokenizer

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """`model.end_tokens`, or else the tokens at which `transformers.generate` would stop."""
        if self.parts.stated_end_ids is not None:
            return self.parts.stated_end_ids
        ends = getattr(self.config.get_text_config(), "eos_token_id", None)
        ends = self.tokenizer.eos_token_id if ends is None else ends
        return frozenset([ends] if isinstance(ends, int) else ends or ())

    def checkpoint_folder(self) -> Path:
        """The folder with the base model's safetensors files, downloaded if need be."""
        return self.parts.base.download_weights()

    def load(self, device: Device) -> PreTrainedModel:
        """The whole model, resident."""
        if self.settings.random_weights:
            require(len(device.gpus) < 2, "model.random_weights cannot span several GPUs")
            return self.fill_randomly(self.skeleton(), device)
        if self.parts.facts.quantisation == "gptq":  # transformers would need a package whose kernels bypass the engine
            require(len(device.gpus) < 2, "a GPTQ checkpoint cannot span several GPUs")
            return Checkpoint(self.checkpoint_folder(), self.skeleton()).fill(device.torch)
        return self.from_pretrained(device_map="auto" if len(device.gpus) > 1 else {"": device.torch})

    def from_pretrained(self, **options: Any) -> PreTrainedModel:
        options |= {"config": deepcopy(self.config), "dtype": self.dtype, "output_loading_info": True}
        options |= {"use_safetensors": True, "trust_remote_code": self.settings.trust_remote_code}
        if is_wrapper(self.parts.config):
            options["key_mapping"] = _TEXT_MODEL_KEYS
        with self._explained("weights"), lora.hidden_from(self.checkpoint_folder()) as folder:
            model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
        # transformers would fill them at random and carry on.
        missing = sorted(report["missing_keys"])
        require(not missing, f"the checkpoint of {self.settings.id} lacks {len(missing)} weights: {missing[:3]}")
        if self.parts.adapter:
            with self._explained("adapter"):
                model = lora.merged(model, self.parts.adapter)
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
        move_buffers(model, device.torch)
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

    def _from_files(self, auto_class: Any, files: ModelFiles) -> Any:
        """By the hub id where there is one, since transformers mends some tokenizers by their model's name."""
        folder, trusted = files.download_small_files(), self.settings.trust_remote_code
        if files.repository is None:
            return auto_class.from_pretrained(folder, trust_remote_code=trusted)
        # Remote code may lie in another repository, which only transformers knows to fetch.
        options = {"revision": files.revision, "trust_remote_code": trusted, "local_files_only": not trusted}
        return auto_class.from_pretrained(files.name, **options)

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        logging.disable_progress_bar()
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
            cause = " ".join(str(error).strip().split("\n\n")[0].split())
            if "trust_remote_code" in str(error):
                cause = "it needs code from its repository: set model.trust_remote_code=true if you trust that"
            raise UserError(f"cannot load the {what} of {self.settings.id}: {cause}") from error


def _text_config(wrapper: Any) -> Any:
    """With the settings that the wrapper keeps for the whole model."""
    config = wrapper.get_text_config()
    for key in ("tie_word_embeddings", "quantization_config", "dtype"):
        if getattr(wrapper, key, None) is not None:
            setattr(config, key, getattr(wrapper, key))
    return config
