import json

import pytest


@pytest.fixture(autouse=True)
def no_data_folder(monkeypatch):
    monkeypatch.delenv("HARNESS_DATA", raising=False)


@pytest.fixture
def write(tmp_path):
    """`write(name, content)` saves text or bytes as given, and a list as JSON Lines."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.fixture
def load():
    def validated_and_loaded(dataset, limit=None, seed=0, tokenizer=None):
        dataset.validate()
        return dataset.load(limit, seed, tokenizer)

    return validated_and_loaded
