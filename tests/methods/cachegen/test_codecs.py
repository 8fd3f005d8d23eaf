import pytest
import torch

from harness.core.errors import UserError
from methods.cachegen.codecs.codec import ModelCard
from methods.cachegen.levels import Bins
from tests.methods.cachegen import reference
from tests.methods.cachegen.blocks import coder_for, joined, random_block

CHUNK = 20


def round_trip(coder, block):
    return coder.decode(coder.encode(block))


def plain_quantised(entries, bins):
    """The released quantiser, a token at a time."""
    result = torch.zeros_like(entries)
    for layer, count in enumerate(bins):
        half = count // 2 - 1
        for token in range(entries.shape[2]):
            vector = entries[layer, :, token]
            if largest := float(vector.abs().max().half()):
                result[layer, :, token] = (vector.double() * half / largest).round() * largest / half
    return result


@pytest.mark.parametrize("tokens", [1, CHUNK - 1, CHUNK, CHUNK + 1])
@pytest.mark.parametrize(
    ("knobs", "key_bins", "value_bins"),
    [
        (dict(level=1), [16, 12], [16, 12]),
        (dict(level=2), [32, 16], [32, 16]),
        (dict(level=3), [32, 32], [32, 32]),
        (dict(key_first_layers=0, key_second_layers=1, key_second_bins=64, value_second_bins=8), [64, 16], [32, 8]),
        (dict(codec="uniform", level=1), [16, 16], [16, 16]),
        (dict(codec="uniform", level=2), [256, 256], [256, 256]),
        (dict(codec="uniform", bins=8), [8, 8], [8, 8]),
    ],
)
def test_the_released_quantiser_matches_its_formula(tokens, knobs, key_bins, value_bins):
    block = random_block(tokens)
    decoded = round_trip(coder_for(chunk_size=CHUNK, **knobs), block)
    torch.testing.assert_close(decoded.keys, plain_quantised(block.keys, key_bins))
    torch.testing.assert_close(decoded.values, plain_quantised(block.values, value_bins))
    assert not joined(decoded)[joined(block) == 0].any()
    assert decoded.positions.equal(block.positions)


def test_a_released_frame_decodes_in_plain_python():
    coder, block = coder_for(level=3), random_block(257)
    data = coder.encode(block)
    frame = coder.open(data).frame(0, 3)
    tables = frame.array("keys.tables", torch.uint16, (2, 12, 33)).tolist()
    largest = frame.array("keys.largest", torch.float16, (2, 257)).tolist()
    rest, planes = bytes(frame.array("keys.data", torch.uint8).tolist()), torch.zeros(2, 257, 12)
    lengths = frame.array("keys.lengths", torch.uint16).tolist()
    for places, length in zip(reference.stream_places(planes.shape, 256, 12), lengths, strict=True):
        symbols = reference.decode_stream(rest[:length], [[*tables[p][c][:-1], 65536] for p, _, c in places])
        rest = rest[length:]
        for (p, t, c), symbol in zip(places, symbols, strict=True):
            planes[p, t, c] = (symbol - 15) * largest[p][t] / 15
    torch.testing.assert_close(coder.decode(data).keys.transpose(1, 2).flatten(2), planes)


def test_layer_boundaries_are_the_released_ones_and_scale_with_depth():
    def table(level, layers):
        bins = Bins.for_level(level, layers)
        return list(map(bins.of_keys, range(layers))), list(map(bins.of_values, range(layers)))

    assert table(1, 32) == ([16] * 20 + [12] * 12, [16] * 2 + [12] * 30)
    assert table(2, 32) == ([32] * 10 + [16] * 22, [32] * 2 + [16] * 30)
    assert table(2, 80) == ([32] * 40 + [16] * 40, [32] * 20 + [16] * 60)
    assert table(2, 16) == ([32] * 5 + [16] * 11, [32] + [16] * 15)
    assert table(2, 1) == ([32], [32])


@pytest.mark.parametrize("tokens", [1, CHUNK - 1, CHUNK, CHUNK + 1])
@pytest.mark.parametrize(("level", "unit"), [(1, 1.0), (2, 0.5), (3, 0.25)])
def test_the_papers_codec_matches_its_description(tokens, level, unit):
    model = ModelCard("three-layers", 3, 2, 6, 3)
    block = random_block(tokens, model)
    decoded = round_trip(coder_for("paper", model, level=level, chunk_size=CHUNK), block)
    for entries, found in ((block.keys, decoded.keys), (block.values, decoded.values)):
        anchors = plain_quantised(entries[:, :, ::10], [256] * 3)
        for layer, size in enumerate((0.5, 1.0, 1.5)):
            for token in range(tokens):
                if token % 10 == 0:
                    slack = entries[layer, :, token].abs().max() / 120  # the step is stored, not the largest value
                    assert (found[layer, :, token] - anchors[layer, :, token // 10]).abs().max() <= slack
                    continue
                anchor = found[layer, :, token - token % 10]
                difference = entries[layer, :, token] - anchor
                step = (difference.square().mean().sqrt() * size * unit).half().float()
                torch.testing.assert_close(found[layer, :, token], anchor + (difference / step).round() * step)


@pytest.mark.parametrize("codec", ["released", "paper", "uniform"])
def test_reconstruction_does_not_depend_on_chunk_boundaries(codec):
    block = random_block(95)
    whole, cut = (round_trip(coder_for(codec, chunk_size=size), block) for size in (1500, 30))
    assert joined(whole).equal(joined(cut))


@pytest.mark.parametrize("codec", ["released", "paper", "uniform"])
def test_an_all_zero_cache_survives_and_an_unscalable_one_is_refused(codec):
    block, coder = random_block(25), coder_for(codec)
    block.keys.zero_(), block.values.zero_()
    assert not joined(round_trip(coder, block)).any()
    for value, cause in ((1e9, "float16"), (torch.nan, "not finite"), (torch.inf, "not finite")):
        block.keys[1, 1, 3, 2] = value
        with pytest.raises(UserError, match=cause):
            coder.encode(block)


@pytest.mark.parametrize(("level", "bits"), [(1, 4), (2, 8)])
def test_the_baseline_takes_its_nominal_bits_and_its_scales(level, bits):
    model = ModelCard("wide", 2, 4, 64, 64)
    size = len(coder_for("uniform", model, level=level).encode(random_block(100, model)))
    payload = 100 * (model.token_values * bits // 8 + 2 * 2 * 2 + 4)
    assert payload < size < payload + 400
