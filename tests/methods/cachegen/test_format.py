import json
import random
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness.core.errors import UserError
from methods.cachegen import CacheGen
from methods.cachegen.codecs.basis import Basis
from methods.cachegen.coder import Coder
from methods.cachegen.frames import Frame
from methods.cachegen.stream import write_stream
from tests.methods.cachegen.blocks import TWO_LAYERS, coder_for, joined, random_block

FIXTURES = Path(__file__).parents[2] / "fixtures" / "cachegen"
CODECS = ["released", "paper", "uniform", "transform"]


def stored(codec):
    """A coder, and a stream of 24 tokens in two chunks, at level 2 and as text."""
    basis = Basis.load(FIXTURES / "tiny.basis")
    return Coder(basis.model, CacheGen(codec), torch.device("cpu"), basis), (FIXTURES / f"{codec}.cgen").read_bytes()


def resealed(frame):
    return frame[:8] + struct.pack("<I", zlib.crc32(frame[12:])) + frame[12:]


@pytest.mark.parametrize("codec", CODECS)
def test_streams_of_format_1_still_decode(codec):
    coder, data = stored(codec)
    expected = load_file(FIXTURES / "decoded.safetensors")[codec]
    torch.testing.assert_close(joined(coder.decode(data)), expected.float(), atol=0.04, rtol=0)
    assert coder.text_chunk(coder.open(data), 1) == (list(range(85, 89)), list(range(20, 24)))


def test_every_truncation_and_every_altered_byte_is_refused():
    coder = coder_for("uniform", chunk_size=2)
    data = coder.encode(random_block(3), [1, 2], [7, 8, 9])
    for at in range(len(data)):
        with pytest.raises(UserError, match="cut short"):
            coder.decode(data[:at])
        with pytest.raises(UserError):
            coder.decode(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
    with pytest.raises(UserError, match="other bytes follow"):
        coder.decode(data + data)


def test_chunks_that_changed_places_are_refused():
    coder = coder_for("uniform", chunk_size=2)
    data = coder.encode(random_block(4))
    start, size = Frame(data).size, coder.open(data).size(0, 2)
    with pytest.raises(UserError, match="not the one indexed"):
        coder.decode(data[:start] + data[start + size :] + data[start : start + size])


def test_foreign_streams_are_refused_with_the_cause():
    data = coder_for().encode(random_block(3))
    for coder, given, cause in [
        (coder_for(model=replace(TWO_LAYERS, id="other")), data, "for another model"),
        (coder_for("paper"), data, "needs the released codec"),
        (coder_for(), data[:4] + struct.pack("<I", 2) + data[8:], "format 2, newer than 1"),
        (coder_for(), b"PK\3\4 an archive, as it happens", "not CacheGen data"),
        (coder_for(), coder_for().encode(random_block(3), [], [1, 2, 3]), "is text"),
    ]:
        with pytest.raises(UserError, match=cause):
            coder.decode(given)
    with pytest.raises(UserError, match=r"holds the levels \[2\], not 3"):
        coder_for().decode(data, 3)


@pytest.mark.parametrize("codec", CODECS)
def test_damage_under_a_right_checksum_is_refused_or_decodes(codec):
    coder, data = stored(codec)
    stream, chance, refused = coder.open(data), random.Random(0), 0
    frame = data[stream.index_size :][: stream.size(0, 2)]
    header_end = 24 + struct.unpack_from("<I", frame, 12)[0]
    starts = [header_end]
    for size in json.loads(frame[24:header_end])["arrays"].values():
        starts.append(starts[-1] + size + -size % 8)
    for _ in range(250):
        damaged = bytearray(frame)
        at = chance.choice([chance.randrange(12, header_end), chance.choice(starts[:-1]) + chance.randrange(12)])
        damaged[at] = chance.choice([0, 255, 128, ord("9"), chance.randrange(256)])
        header = {"model": stream.model, "codec": codec, "basis": stream.basis}
        try:
            assert len(coder.decode(write_stream(header, [20], [{2: resealed(bytes(damaged))}]))) == 20
        except UserError:
            refused += 1
    assert refused > 50


def test_a_damaged_basis_is_refused_by_name(tmp_path):
    sound, path = (FIXTURES / "tiny.basis").read_bytes(), tmp_path / "my.basis"
    for data, cause in [(sound[:-8], "cut short"), (sound[:-1] + b"x", "checksum"), (stored("paper")[1], "basis_for")]:
        path.write_bytes(data)
        with pytest.raises(UserError, match=f"my.basis: .*{cause}"):
            Basis.load(path)
