"""`harness train-predictor`"""

import argparse
from dataclasses import asdict, fields, replace
from pathlib import Path
from statistics import fmean

from omegaconf import OmegaConf

from harness.core.errors import require
from harness.core.models import resolve_model
from harness.plan import plan_points
from harness.plan.config import Settings, build, one_line_errors
from harness.runner.job import Job, ModelCache
from methods.expert_cache import ExpertCache
from methods.expert_cache.checks import check_ranges, model_shape
from methods.expert_cache.knobs import STRIDE_KNOBS, Knobs
from methods.expert_cache.stride import BLOCK_INPUT, Stride
from methods.expert_cache.training.recipe import LOSSES, TARGETS, Recipe

_PREFIX = "expert_cache."


def train_predictor(argv: list[str]) -> None:
    """Trains a predictor for the expert cache's prefetch."""
    parser = argparse.ArgumentParser(
        prog="harness train-predictor",
        description="Records routing on a workload, and trains a predictor for the expert cache on it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for a run: model, dataset, limit, knobs")
    parser.add_argument("-o", "--output", type=Path, default="predictor.safetensors", help="the file to write")
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    for field in fields(Recipe):
        choices = {"loss": LOSSES, "target": TARGETS}.get(field.name)
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default, choices=choices, **field.metadata)
    arguments = parser.parse_intermixed_args(argv)
    recipe = Recipe(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
    recipe.validate()

    knobs = _knobs([item for item in arguments.overrides if item.startswith(_PREFIX)])
    path = knobs.predictor_file or arguments.output.expanduser()
    require(path.parent.is_dir(), f"folder {path.parent} does not exist")
    require(not path.is_dir(), f"{path} is a folder: give the name of a file")
    require(arguments.force or not path.exists(), f"{path} exists: give --force to replace it")
    _train([item for item in arguments.overrides if not item.startswith(_PREFIX)], knobs, recipe, path)


def _knobs(overrides: list[str]) -> Knobs:
    """Read here, because planning would look for the predictor that is yet to be trained."""
    with one_line_errors():
        values = OmegaConf.to_container(OmegaConf.from_dotlist([item.removeprefix(_PREFIX) for item in overrides]))
    assert isinstance(values, dict)
    knobs = build(ExpertCache, {str(key): value for key, value in values.items()}, _PREFIX)
    check_ranges(knobs)
    default_input = knobs.predict_input_mode in (None, BLOCK_INPUT)
    require(
        default_input or knobs.predictor_type != "sep", f"predictor_type=sep needs predict_input_mode={BLOCK_INPUT}"
    )
    require(
        default_input or not knobs.layer_predict_use_last_output,
        f"layer_predict_use_last_output needs predict_input_mode={BLOCK_INPUT}",
    )
    return replace(
        knobs,
        predict_input_mode=knobs.predict_input_mode or BLOCK_INPUT,
        predictor_type=knobs.predictor_type or ("sep" if default_input else "legacy"),
    )


def _train(overrides: list[str], knobs: Knobs, recipe: Recipe, path: Path) -> None:
    points = plan_points([*overrides, "method=expert_cache", "baseline=false"])
    require(len(points) == 1, f"train-predictor takes one model and workload, but these keys give {len(points)}")
    point = replace(points[0], methods=(ExpertCache(expert_bits=knobs.expert_bits),))
    facts = resolve_model(point.model)
    outputs = [item.partition("=")[2] for item in overrides if item.startswith("output=")]
    job = Job(point, ModelCache(), Path(outputs[-1] if outputs else Settings.output).expanduser() / "artifacts")

    import torch
    from tqdm import tqdm

    from methods.expert_cache.runtime.blocks import moe_layers
    from methods.expert_cache.runtime.learned import KIND
    from methods.expert_cache.stored import write_stored
    from methods.expert_cache.training.examples import examples_for
    from methods.expert_cache.training.fit import held_out, train_networks

    stride = Stride(**knobs.given(STRIDE_KNOBS))
    if stride.limit_layer_0_window is None and len(moe_layers(job.source.skeleton())) == facts.layers:
        # With no dense layer before it, the first block sees only the token, which says little of later layers.
        stride = replace(stride, limit_layer_0_window=1)
    print(f"Recording {len(job.samples)} samples, unless that was done before", flush=True)
    examples = examples_for(job, stride, knobs.expert_bits)
    held = held_out(examples["prompts"], recipe.seed)
    networks = train_networks(examples, stride, recipe, torch.device(point.workload.device))
    trained = list(tqdm(networks, "Training", len(stride.networks(examples["chosen"].shape[1])), disable=None))
    weights = [len(network.targets) for network in trained]
    accuracy = fmean([network.accuracy for network in trained], weights)
    popular = fmean([network.popular_accuracy for network in trained], weights)
    header = {"stride": asdict(stride), "shape": model_shape(facts), "model": point.model.id}
    arrays = {name: array for network in trained for name, array in network.arrays.items()}
    write_stored(path, KIND, header | {"recipe": asdict(recipe), "accuracy": accuracy}, arrays)

    print("network  layers  epochs  accuracy")
    for network in trained:
        layers = f"{network.targets[0]}-{network.targets[-1]}" if len(network.targets) > 1 else network.targets[0]
        print(f"{network.name:7}  {layers:>6}  {network.epochs:6}  {network.accuracy:8.3f}")
    print(f"Trained on {(~held).sum()} tokens; {held.sum()} of other prompts were held out")
    print(f"Held-out accuracy {accuracy:.3f}; always guessing the most used experts gives {popular:.3f}")
    print(f"Use it with expert_cache.predictor_model_path={path}")
