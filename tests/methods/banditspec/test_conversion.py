from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file

from harness.core.errors import UserError
from harness.core.pretrained import files
from methods.banditspec.heads.conversion import convert_drafter
from tests.methods.banditspec.support import ragged_requests, save_published_head, speculate, total
from tests.methods.banditspec.test_knobs import plan


@pytest.fixture
def pickled(tmp_path):
    folder = save_published_head(tmp_path / "published")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def test_planning_names_the_command_that_converts_a_pickled_head(small_engine, target, drafter_knobs, pickled):
    with pytest.raises(UserError, match=f"harness convert-drafter {pickled} -o FOLDER"):
        plan(target, eagle_head=str(pickled))
    converted = pickled.parent / "converted"
    convert_drafter([str(pickled), "-o", str(converted)])
    plan(target, eagle_head=str(converted))
    ours, original = (
        total(speculate(small_engine, ragged_requests(), policy="fixed", eagle_head=str(head)), "acceptance_rate")
        for head in (converted, drafter_knobs["eagle_head"])
    )
    assert ours == original
    with pytest.raises(UserError, match="is not empty"):
        convert_drafter([str(pickled), "-o", str(converted)])


def test_a_pickled_head_on_the_hub_is_refused_while_planning(target, pickled, monkeypatch):
    class Repository:
        id, commit, snapshot = "someone/pickled-head", "0" * 40, pickled

        def names(self):
            return ["config.json", "pytorch_model.bin"]

        def file(self, name):
            assert name == "config.json"
            return pickled / name

    monkeypatch.setattr(files.Repository, "at", lambda *_: Repository())
    monkeypatch.setattr("huggingface_hub.HfApi.get_repo_discussions", lambda *_, **__: [])
    with pytest.raises(UserError, match="harness convert-drafter someone/pickled-head"):
        plan(target, eagle_head="someone/pickled-head")


def test_a_head_without_weights_is_refused_while_planning(target, pickled):
    (pickled / "pytorch_model.bin").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        plan(target, eagle_head=str(pickled))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"fc.weight": Fraction(1, 2)}, "more than tensors"),
        (b"torn", "damaged"),
        ([torch.ones(2)], "does not hold the tensors of an EAGLE head"),
    ],
)
def test_what_is_not_a_heads_tensors_is_refused(pickled, content, message):
    file, output = pickled / "pytorch_model.bin", pickled.parent / "converted"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(UserError, match=message):
        convert_drafter([str(pickled), "-o", str(output)])
    assert not list(output.iterdir())
