import pytest

from tests.methods.banditspec.support import ALPHABET, SMALL, prompt, save_published_head
from tests.support.running import load_engine


@pytest.fixture(scope="session")
def target(tiny_model):
    return tiny_model("llama", **SMALL)


@pytest.fixture(scope="session")
def small_engine(target):
    return load_engine(target)


@pytest.fixture(scope="session")
def drafter_knobs(tiny_model, tmp_path_factory):
    """The knobs that say where the corpus, the smaller model and the head are."""
    folder = tmp_path_factory.mktemp("drafters")
    lines = ("".join(ALPHABET[token] for token in prompt(80, seed)) for seed in range(50, 60))
    (folder / "corpus.txt").write_text("\n".join(lines))
    return {
        "corpus": str(folder / "corpus.txt"),
        "draft_model": str(tiny_model("llama", seed=1, num_hidden_layers=1, **SMALL)),
        "eagle_head": str(save_published_head(folder / "head")),
    }
