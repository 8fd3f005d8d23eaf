"""Fits an EAGLE head: to predict the model's next hidden state, and through it the model's next token."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from harness.core.errors import require
from harness.engine import Batch, Draft, Engine, Pass, Proposer, Row
from harness.runner.job import Job
from methods.banditspec.drafters.eagle import HiddenStates, logit_divisor, record
from methods.banditspec.drafters.head import Head, build_network, published_weights

_LONGEST_TEXT = 2048  # of a longer one, the end is used
_HELD_OUT_EVERY = 10
_WARM_UP_SHARE = 0.1
_NOISE = 0.1  # on the hidden states read, relative to their size: in a chain the head reads its own, inexact ones
_MOST_GRADIENT_NORM = 0.5


class _Recorder(Proposer):
    """Writes each finished row's tokens and hidden states to a file, so that memory does not bound the data."""

    def __init__(self, folder: Path, progress: tqdm) -> None:
        self._folder, self._progress = folder, progress
        self.files: list[Path] = []

    def reset(self) -> None:
        self.files.clear()
        self._progress.reset()

    def prepare(self, batch: Batch) -> None:
        self._states = [HiddenStates(row) for row in batch.rows]

    def after_pass(self, current: Pass) -> None:
        record(current, self._states)

    def propose(self, batch: Batch, rows: Sequence[Row]) -> Sequence[Draft]:
        return [Draft()] * len(rows)

    def finish(self, batch: Batch) -> None:
        for row, states in zip(batch.rows, self._states, strict=True):
            tokens = [*states.lead, *row.output]
            if len(row.output) > 1:
                text = {
                    "tokens": torch.tensor(tokens[-_LONGEST_TEXT:]),
                    "hidden": states.before(0, len(tokens))[-_LONGEST_TEXT:].cpu(),
                    "answered": torch.tensor(len(row.output) - 1),
                }
                self.files.append(self._folder / f"{len(self.files)}.safetensors")
                save_file(text, self.files[-1])
        self._progress.update(len(batch.rows))


class _Student:
    """The head in float32, between the model's frozen embedding and output layer."""

    def __init__(self, engine: Engine, config: dict[str, Any], example: Path) -> None:
        self._device = engine.device.torch
        self.network = build_network(config).to(self._device)
        self._output = engine.model.get_output_embeddings().weight.to(self._device, torch.float32)
        self._divisor = logit_divisor(engine.config)
        table = engine.model.get_input_embeddings().weight.to(self._device, torch.float32)
        self._size = float(load_file(example)["hidden"].float().square().mean().sqrt())
        # Embeddings are far smaller than hidden states. They are learnt from at equal size, then folded back.
        self._boost = self._size / float(table.square().mean().sqrt())
        self.network.model.embed_tokens.table = table * self._boost

    def loss(self, file: Path) -> torch.Tensor:
        text = load_file(file, device=str(self._device))
        hidden = text["hidden"].float()
        predicted = self._predict(text["tokens"], hidden + torch.randn_like(hidden) * _NOISE * self._size)
        distance = F.smooth_l1_loss(predicted / self._size, hidden[1:] / self._size)
        return distance + F.cross_entropy(self._logits(predicted), self._logits(hidden[1:]).softmax(dim=-1))

    @torch.no_grad()
    def agreement(self, file: Path) -> torch.Tensor:
        """For each output token after the first, whether the head's choice is the model's."""
        text = load_file(file, device=str(self._device))
        hidden, answer = text["hidden"].float(), slice(-int(text["answered"]), None)
        predicted = self._predict(text["tokens"], hidden)
        return self._logits(predicted[answer]).argmax(dim=-1) == self._logits(hidden[1:][answer]).argmax(dim=-1)

    def weights(self) -> dict[str, torch.Tensor]:
        weights = {name: weight.clone() for name, weight in published_weights(self.network).items()}
        weights["fc.weight"].chunk(2, dim=1)[0].mul_(self._boost)
        return weights

    def _predict(self, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        self.network.model.embed_tokens.hidden = hidden[:-1]
        return self.network.model(tokens[None, :-1], use_cache=False).last_hidden_state[0]

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden / self._divisor, self._output)


def train_head(job: Job, scratch: Path, epochs: int, learning_rate: float | None) -> Head:
    require(len(job.samples) > 1, "train-drafter needs 2 samples or more, to hold one out: raise limit")
    with tqdm(total=len(job.samples), desc="answering", unit="sample", disable=None) as progress:
        recorder = _Recorder(scratch, progress)
        job.run_with([recorder])
    require(len(recorder.files) > 1, "train-drafter needs 2 answers of 2 tokens or more: raise max_new_tokens or limit")
    held_out = recorder.files[::_HELD_OUT_EVERY]
    files = [file for index, file in enumerate(recorder.files) if index % _HELD_OUT_EVERY]
    config, seed = _head_config(job.engine), job.point.workload.seed
    torch.manual_seed(seed)
    student = _Student(job.engine, config, files[0])
    random = Random(seed)
    order = [file for _ in range(epochs) for file in random.sample(files, len(files))]
    _fit(student, order, learning_rate or 1 / config["hidden_size"])
    agreed = torch.cat([student.agreement(file) for file in held_out])
    config["training"] = {
        "model": job.point.model.id,
        "model_revision": job.point.model.revision,
        "dataset": job.point.dataset.name,
        "epochs": epochs,
        "tokens": sum(len(load_file(file)["tokens"]) - 1 for file in files),
        "held_out_tokens": len(agreed),
        "held_out_agreement": float(agreed.float().mean()),
    }
    return Head(config, student.weights())


def _fit(student: _Student, order: Sequence[Path], learning_rate: float) -> None:
    """One text a step, at a rate that climbs and then falls to nothing."""
    parameters = list(student.network.parameters())
    optimiser = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.95), fused=True)
    steps = len(order)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (_WARM_UP_SHARE * steps), 1 - step / steps)
    )
    for file in tqdm(order, desc="training", unit="text", disable=None):
        loss = student.loss(file)
        require(loss.isfinite(), "training diverged: lower --learning-rate")
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, _MOST_GRADIENT_NORM)
        optimiser.step()
        schedule.step()


def _head_config(engine: Engine) -> dict[str, Any]:
    """One Llama layer as wide as the model, whatever the model's family."""
    size = engine.config.hidden_size
    heads = engine.query_heads if size % (2 * engine.query_heads) == 0 else 1
    return {
        "vocab_size": engine.config.vocab_size,
        "hidden_size": size,
        "intermediate_size": size * 8 // 3,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": min(engine.kv_heads, heads),
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }
