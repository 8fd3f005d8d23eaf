"""What an EAGLE head's config.json says, in each published layout. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.core.errors import require

FORMAT_KEY = "harness_eagle_format"
EAGLE1_FORMAT, EAGLE3_FORMAT = 1, 2
WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_SPECFORGE_ARCHITECTURE = "LlamaForCausalLMEagle3"
_SHAPE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


@dataclass(frozen=True)
class Eagle3Layout:
    family: str  # of the head's own layers: llama or qwen3
    decoder: dict[str, Any]  # the arguments of that family's config
    draft_vocabulary: int
    target_hidden_size: int
    layer_inputs: tuple[int, ...]  # the head reads what enters these layers of the model
    norm_before_residual: bool  # the attention's output is added to the normalised state
    norm_before_fc: bool  # the joined states are normalised as one
    fc_norm: bool  # each of them is normalised by itself
    norm_before_logits: bool
    feeds_back_normalised: bool  # the next step reads the state after the final norm


def is_eagle3(config: Mapping[str, Any]) -> bool:
    named = _SPECFORGE_ARCHITECTURE in (config.get("architectures") or ())
    return named or "draft_vocab_size" in config or config.get("speculators_model_type") == "eagle3"


def decoder_shape(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes and rotary settings of the head's own layers."""
    decoder = config.get("transformer_layer_config") or config
    return {key: decoder[key] for key in _SHAPE_KEYS if decoder.get(key) is not None}


def usual_layer_inputs(layers: int) -> tuple[int, ...]:
    """A low, a middle and a high layer of a model with this many."""
    return 2, layers // 2, layers - 3


def eagle3_layout(config: Mapping[str, Any], target_layers: int) -> Eagle3Layout:
    """Reads the layouts of the EAGLE authors, SpecForge and speculators."""
    is_speculators = "transformer_layer_config" in config
    stated = config["transformer_layer_config"] if is_speculators else config
    family = stated.get("model_type", "llama") if is_speculators else "llama"
    require(family in ("llama", "qwen3"), f"EAGLE-3 heads with {family} layers are not supported")
    decoder = decoder_shape(config) | {key: stated[key] for key in ("attention_bias", "mlp_bias") if key in stated}
    for key in ("vocab_size", "hidden_size"):
        require(isinstance(decoder.get(key), int), f"an EAGLE-3 head's config.json needs a whole number for {key}")
    if "sliding_attention" in (stated.get("layer_types") or ()):
        decoder |= {key: stated.get(key) for key in ("layer_types", "sliding_window")} | {"use_sliding_window": True}
    # SpecForge's `norm_output` is another switch under the same name: it is on by default, and off drops the norm.
    is_specforge = _SPECFORGE_ARCHITECTURE in (config.get("architectures") or ()) and not is_speculators
    return Eagle3Layout(
        family,
        decoder,
        config.get("draft_vocab_size") or decoder["vocab_size"],
        config.get("target_hidden_size") or decoder["hidden_size"],
        _layer_inputs(config, target_layers),
        norm_before_residual=bool(config.get("norm_before_residual")),
        norm_before_fc=bool(config.get("norm_before_fc")),
        fc_norm=bool(config.get("fc_norm")),
        norm_before_logits=not is_specforge or config.get("norm_output") is not False,
        feeds_back_normalised=not is_specforge and bool(config.get("norm_output")),
    )


def _layer_inputs(config: Mapping[str, Any], target_layers: int) -> tuple[int, ...]:
    outputs = (config.get("eagle_config") or {}).get(LAYER_IDS)  # SpecForge names the layers that the states leave
    named = config.get(LAYER_IDS) or outputs or usual_layer_inputs(target_layers)
    require(
        isinstance(named, list | tuple) and all(isinstance(layer, int) for layer in named),
        f"an EAGLE-3 head's {LAYER_IDS} must be a list of whole numbers, not {named}",
    )
    layers = tuple(layer + (named is outputs) for layer in named)
    require(
        all(0 <= layer <= target_layers for layer in layers),
        f"the EAGLE-3 head was made for another model: it reads layers {list(named)}, "
        f"and the model has {target_layers}",
    )
    return layers
