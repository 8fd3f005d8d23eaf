import json

import pytest

from harness.core.errors import UserError
from harness.core.workload import Workload
from methods.cachegen import CacheGen
from methods.cachegen.codecs.basis import Basis
from methods.cachegen.runtime.traces import read_traces
from methods.cachegen.training.calibration import read_calibration
from methods.cachegen.training.command import fit_basis


def validate(**knobs):
    CacheGen(**knobs).validate(Workload(device="cpu"), None, ())


@pytest.mark.parametrize(
    ("knobs", "cause"),
    [
        (dict(codec="transfrom"), "did you mean 'transform'"),
        (dict(codec="uniform", level=8), "from 1 .* to 2 for the uniform codec"),
        (dict(level=0), "cachegen.level"),
        (dict(chunk_size=0), "from 1 to 30000"),
        (dict(bandwidth_gbps=0), "above 0"),
        (dict(slo=float("nan")), "above 0"),
        (dict(rule="best"), "cachegen.rule"),
        (dict(link="real"), "cachegen.link"),
        (dict(key_first_bins=2), "from 4 to 256"),
        (dict(key_first_bins=8, slo=1), "cachegen.rule=fixed"),
        (dict(trace="absent.jsonl"), "does not exist"),
        (dict(codec="transform", basis="absent"), "does not exist"),
        (dict(codec="transform", calibration="absent.txt"), "cannot read"),
    ],
)
def test_bad_knobs_are_refused_while_planning(knobs, cause):
    with pytest.raises(UserError, match=cause):
        validate(**knobs)


def test_only_the_entropy_coded_codecs_need_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    validate(codec="uniform")
    with pytest.raises(UserError, match=r"no C\+\+ compiler"):
        validate()


def test_identity_holds_what_applies_and_the_content_of_files(tmp_path):
    assert CacheGen("text", level=1).identity() == CacheGen("text", level=3, recent_tokens=9).identity()
    assert CacheGen(slo=2.0).identity() == CacheGen(rule="paper").identity() != CacheGen().identity()
    identities = []
    for name, text in (("a.txt", "1\n"), ("b.txt", "1"), ("a.txt", "2\n")):
        (tmp_path / name).write_text(text)
        identities.append(
            CacheGen("transform", trace=str(tmp_path / name), calibration=str(tmp_path / name)).identity()
        )
    assert identities[0] == identities[1]
    assert all(identities[0][knob] != identities[2][knob] for knob in ("trace", "calibration"))


def test_the_released_traces_are_read(shared_data):
    path = shared_data / "cachegen" / "bw.jsonl"
    assert read_traces(str(path)) == [tuple(json.loads(line)["bw"]) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\ufeff{"BW": [0.5, 3]}\r\n\r\n'),
        ("a.csv", 'My link\nrun;Bw\n1;"[0.5, 3]"\n'),
        ("a.csv", "second,bw\n0,0.5\n1,3\n"),
        ("a.txt", "0.5\n\n3\n"),
        ("a.csv", "second;bw\n1;0,5\n2;3\n"),
        ("a.csv", "bw\n0,5\n3\n"),
        ("a.csv", "0.5\r\n3\r\n"),
        ("a.csv", "0,5\n3\n"),
        ("a.csv", "0.5, 3"),
        ("a.jsonl", "0.5\n3\n"),
        ("a.jsonl", "[0.5, 3]\n"),
        ("a.json", "[\n[0.5,\n 3]\n]"),
    ],
)
def test_a_trace_as_users_save_it(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_traces(str(tmp_path / name)) == [(0.5, 3.0)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1,5\n2,3\n", "one number or two"), ("1;0.5\n2;3\n", "add a header"), ("[" * 100_000 + "1]", "nested more than")],
    ids=["commas", "columns", "deep"],
)
def test_bare_numbers_that_are_ambiguous_are_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_traces(str(tmp_path / "a.csv"))


@pytest.mark.parametrize("value", ["[]", "[1, 0]", "[-1]", '["fast"]', "[NaN]", "[true]", "[[1]]", "null", "2"])
def test_a_bad_trace_is_refused_with_its_line(tmp_path, value):
    (tmp_path / "a.jsonl").write_text(f'{{"bw": [1]}}\n{{"bw": {value}}}\n')
    with pytest.raises(UserError, match=r"a\.jsonl:2"):
        read_traces(str(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("data", "cause"), [(b" \n", "empty"), (b"\xff\xfea\0", "UTF-8"), (b"a" * 300_000, "256 KiB")], ids=len
)
def test_bad_calibration_text_is_refused(tmp_path, data, cause):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UserError, match=cause):
        read_calibration(str(tmp_path / "a.txt"))


def test_fit_basis_writes_a_file_and_never_over_one(tiny_model, short_text, tmp_path):
    arguments = [f"model.id={tiny_model()}", "-o", str(tmp_path / "my.basis"), f"cachegen.calibration={short_text}"]
    fit_basis(arguments)
    assert Basis.load(tmp_path / "my.basis").model.layers == 3
    with pytest.raises(UserError, match="exists"):
        fit_basis(arguments)


def test_random_traces_span_the_paper_s_range_and_are_the_same_for_every_point():
    traces = CacheGen(trace="random", total_traces=20).traces()
    bandwidths = sorted(bandwidth for trace in traces for bandwidth in trace)
    assert len(set(traces)) == 20 and CacheGen("uniform", trace="random", total_traces=2).traces() == traces[:2]
    assert 0.1 <= bandwidths[0] < 0.2 and 9.9 < bandwidths[-1] <= 10
    assert bandwidths[len(bandwidths) // 2] == pytest.approx(5.05, abs=0.3)
