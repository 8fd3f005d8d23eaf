"""Tiny quantised checkpoints, each beside a plain one with the weights that its codes stand for."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def _words(codes, bits):
    """Packs along the first axis, the earliest code lowest."""
    runs = codes.reshape(-1, 32 // bits, codes.shape[1]).astype(np.uint64)
    words = sum(runs[:, place] << np.uint64(bits * place) for place in range(32 // bits))
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def _save(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def gptq_pair(source, folder, bits, checkpoint_format="gptq", desc_act=True):
    """Every projection gets random codes, in groups of 16 inputs."""
    plain, packed, random = load_file(source / "model.safetensors"), {}, np.random.default_rng(0)
    for name, weight in plain.items():
        if not (name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")) and weight.dim() == 2):
            packed[name] = weight
            continue
        (outputs, inputs), layer = weight.shape, name.removesuffix(".weight")
        groups = random.permutation(inputs) // 16 if desc_act else np.arange(inputs) // 16
        codes = random.integers(0, 2**bits, (inputs, outputs))
        zeros = 2 ** (bits - 1) + random.integers(-1, 2, (inputs // 16, outputs))
        scales = (random.uniform(0.4, 0.8, zeros.shape) / 2**bits).astype(np.float16)
        plain[name] = torch.tensor(((codes - zeros[groups]) * scales[groups].astype(np.float64)).T, dtype=torch.float32)
        packed[f"{layer}.qweight"], packed[f"{layer}.scales"] = _words(codes, bits), torch.from_numpy(scales)
        packed[f"{layer}.qzeros"] = _words(zeros.T - (checkpoint_format == "gptq"), bits).T
        if desc_act:
            packed[f"{layer}.g_idx"] = torch.tensor(groups, dtype=torch.int32)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 16, "checkpoint_format": checkpoint_format}
    return _save(source, folder / "packed", packed, quantization_config=settings), _save(
        source, folder / "plain", plain
    )


def mxfp4_checkpoint(source, folder):
    """Random codes. transformers can expand this one itself."""
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        tensors[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8, generator=generator)
    return _save(source, folder / "packed", tensors, quantization_config={"quant_method": "mxfp4"})
