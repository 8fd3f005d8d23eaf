"""Runs models without the launcher: through the engine, and through transformers alone."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.core.dataset import Dataset, Loaded
from harness.core.digest import digest
from harness.core.models import ModelConfig
from harness.core.native import has_openmp
from harness.core.point import Point
from harness.core.workload import Workload
from harness.engine import Device, Engine, ModelSource
from harness.runner.job import Job
from harness.runner.model_cache import ModelCache

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
needs_kernels = pytest.mark.skipif(not has_openmp(), reason="needs a C++ compiler with OpenMP")
needs_x86 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")


def load_engine(model, loader=None, device="cpu", dtype="float32", forward="auto", **settings):
    return Engine(ModelSource(ModelConfig(str(model), **settings), dtype), Device(device), loader, forward)


def stock_model(model):
    return AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32, attn_implementation="eager").eval()


def stock_tokens(model, prompt, max_new_tokens, **options):
    """What `transformers.generate` gives, greedily."""
    ids = torch.tensor([list(prompt)])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


class GivenSamples(Dataset):
    name = "given"

    def __init__(self, samples):
        self.samples = list(samples)

    def load(self, limit, seed, tokenizer):
        return Loaded(self.samples[:limit])


def make_job(model, samples, methods=(), artifacts=None, models=None, **workload):
    """`model` is a folder, a hub id or a ModelConfig; `methods` are instances of their knobs."""
    settings = model if isinstance(model, ModelConfig) else ModelConfig(str(model))
    workload = Workload(**{"device": "cpu", "dtype": "float32"} | workload)
    baseline = digest(repr((settings, samples, workload)))[:16]
    point_id = digest(repr((baseline, methods)))[:16] if methods else baseline
    point = Point(point_id, baseline, settings, GivenSamples(samples), workload, tuple(methods))
    return Job(point, models or ModelCache(), artifacts)


def run_point(*arguments, **options):
    """The records of `make_job(...)`."""
    return [record for batch in make_job(*arguments, **options).records() for record in batch]
