from functools import cache

import pytest

from methods.cachegen.training.calibration import read_calibration


@pytest.fixture(scope="session")
def short_text(tmp_path_factory):
    """Calibration text that is quick to fit on, at one token a byte. Bases go in a new folder, so each is fitted."""
    path = tmp_path_factory.mktemp("calibration") / "text.txt"
    path.write_text(read_calibration(None)[:700], encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("methods.cachegen.training.fit.user_cache", lambda name: path.parent)
        yield str(path)


@pytest.fixture(scope="session")
def transform_for(engine_for, short_text):
    from methods.cachegen import CacheGen
    from methods.cachegen.coder import Coder

    @cache
    def build(family="llama", **knobs):
        return Coder.for_engine(engine_for(family), CacheGen("transform", calibration=short_text, **knobs))

    return build
