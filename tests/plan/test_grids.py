"""Sweep files, ranges, and what the command line does to them."""

import itertools
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st

from harness.commands.hydra import grammar
from harness.commands.hydra.source import HydraSource
from harness.plan.expansion import expand_sweep
from harness.plan.grid import Product, axis_of, expand, override
from harness.plan.spelling import spell

STORED = Path(__file__).resolve().parents[1] / "fixtures" / "plan" / "sweep.yaml"
COLUMNS = "method dataset.task max_new_tokens rate offload.slots"


@pytest.fixture
def rows(desk):
    return lambda *arguments: desk.table(COLUMNS, f"sweep='{STORED}'", *arguments)


def test_a_stored_file_with_products_zips_unions_and_exclusions(rows):
    assert rows() == [
        ("trim", "long", 128, 0.25, None),
        ("trim", "long", 128, 0.5, None),
        ("trim", "short", 32, 0.5, None),
        ("offload", "long", 128, None, 2),
        ("offload", "short", 32, None, 2),
    ]


def test_the_manuals_example(desk):
    page = (Path(__file__).resolve().parents[2] / "docs" / "sweeps.md").read_text()
    desk.write("example.yaml", page.split("```yaml")[1].split("```")[0])
    for narrowing, count in (([], 8), (["method=snapkv", "dataset.task=qasper"], 2)):
        arguments = ["sweep=example.yaml", *narrowing]
        assert len(expand_sweep(HydraSource(arguments)).assignments) == count


def test_sizes(desk):
    assert set(desk.table("limit seed", f"sweep='{STORED}'")) == {(2, 0)}
    assert set(desk.table("limit seed", f"sweep='{STORED}'", "size=full")) == {(200, 0), (200, 1), (200, 2)}
    assert "did you mean 'full'?" in desk.error(f"sweep='{STORED}'", "size=ful")
    assert "add sweep=NAME" in desk.error("size=full")


def test_the_command_line_narrows_and_extends(rows):
    assert rows("method=offload", "dataset.task=short") == [("offload", "short", 32, None, 2)]
    assert rows("method=trim", "max_new_tokens=32", "rate=0.25,0.5,0.75") == [
        ("trim", "short", 32, 0.5, None),
        ("trim", "short", 32, 0.75, None),
    ]
    assert rows("method=offload", "max_new_tokens=4") == [("offload", task, 4, None, 2) for task in ("long", "short")]
    assert rows("method=prune", "dataset=prompts", "max_new_tokens=4") == [("prune", None, 4, None, None)]


def test_another_model_takes_nothing_from_the_files(desk):
    desk.write("s.yaml", "model: sparse")
    assert desk.plan("sweep=s.yaml", "model.id=./dense").points[0].point.model.chat_template is None
    desk.write("s.yaml", "model.id: ./sparse")
    assert desk.table("model_id", "sweep=s.yaml", "model=dense") == [("./dense",)]


def test_several_files_are_a_union_and_the_users_own_file_wins(desk):
    desk.write("sweeps/snapkv.yaml", "seed: 1")
    desk.write("conf/sweeps/second.yaml", "seed: [2, 3]")
    desk.write("sweeps/second.yaml", "seed: 9")
    assert desk.table("seed", "sweep=snapkv,second") == [(1,), (2,), (3,)]
    desk.write("conf/model/smollm2-135m.yaml", "id: ./dense")
    assert desk.table("model_id", "model=smollm2-135m") == [("./dense",)]


def test_hydras_own_grids_are_run_or_refused_but_never_dropped(desk):
    for name, seeds in (("a", "1,2"), ("b", "3,4")):
        params = f"hydra:\n  sweeper:\n    params:\n      seed: {seeds}"
        desk.write(f"conf/experiment/{name}.yaml", f"# @package _global_\nrate: 0.75\n{params}")
    assert desk.table("seed rate", "+experiment=a") == [(1, 0.75), (2, 0.75)]
    assert desk.table("seed rate", "+experiment=a", "seed=7", "model=dense") == [(7, 0.75)]
    assert "use sweep=A,B" in desk.error("+experiment=a,b")


def test_the_time_in_a_setting_is_one_moment_for_all_points(desk):
    assert desk.plan("seed=1,2,3", "output=runs/${now:%f}").settings.output.removeprefix("runs/").isdigit()


def test_a_path_needs_no_quotes_of_hydras(desk):
    desk.write("données (1)/l'été=2.yaml", "seed: 4")
    assert desk.table("seed", "sweep=données (1)/l'été=2.yaml") == [(4,)]
    assert "cannot read" in desk.error("sweep=é,è")


def test_a_data_set_preset(desk):
    desk.write("conf/dataset/haystack.yaml", "name: needle\nlength: 512")
    assert desk.table("dataset dataset.length dataset.depth", "dataset=haystack", "dataset.depth=0") == [
        ("needle", 512, 0)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trim.layers: [1, 2]", [([1, 2], 0.5)]),
        ("trim.layers: [[1], []]", [([1], 0.5), ([], 0.5)]),
        ("trim: {rate: [1e-1, 1]}", [([], 0.1), ([], 1)]),
        ("rate: range(0.1,0.4,0.1)", [([], 0.1), ([], 0.2), ([], 0.3)]),
        ("\ufeff# a title\r\n\r\nrate: [0.2]\r\n", [([], 0.2)]),
    ],
)
def test_values_as_people_write_them(desk, text, expected):
    desk.write("s.yaml", text)
    assert desk.table("trim.layers rate", "sweep=s.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a YAML mapping"),
        ("- limit: 1", "must be a YAML mapping"),
        ("limit: [1", "line 1"),
        ("limit: 1\nlimit: 2", "duplicate key limit"),
        (b"limit: \xff", "s.yaml"),
        ("limit: []", "limit has no values"),
        ("limti: 1", "s.yaml: unknown key 'limti': did you mean 'limit'?"),
        ("zip: {limit: [1, 2], seed: [1]}", "limit has 2, seed has 1"),
        ("seed: 1\nzip: {limit: [1], seed: [1]}", "seed is set twice"),
        ("union: [3]", "must be a mapping"),
        ("seed: 1\nexclude: [{limit: 1}]", "exclude names limit"),
        ("seed: 1\nexclude: [{seed: 1}]", "no point is left"),
        ("offload.slots: 2", "no point selects offload"),
        ("hydra/launcher: basic", "belongs on the command line"),
        ("format: 2", "upgrade harness"),
    ],
)
def test_a_bad_file_gets_one_line(desk, text, message):
    desk.write("s.yaml", text)
    assert message in desk.error("sweep=s.yaml")


@budget(max_examples=40)
@given(st.integers(-20, 20), st.integers(-20, 20), st.integers(-9, 9).filter(bool), st.sampled_from([10, 100]))
def test_a_range_has_the_values_that_exact_arithmetic_gives(start, stop, step, scale):
    (parsed,) = grammar.parse([f"x=range({start / scale},{stop / scale},{step / scale})"])
    assert grammar.values_of(parsed) == [float(Fraction(value, scale)) for value in range(start, stop, step)]


_TEXT = st.text("ab1.e-,:'\"\\ {}[]=é/+", max_size=6) | st.sampled_from(["null", "True", "1e3", "inf"])
_VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | _TEXT


@budget(max_examples=60)
@given(_VALUES | st.lists(_VALUES, max_size=3) | st.dictionaries(st.sampled_from("ab"), _VALUES))
def test_a_spelt_value_is_read_back(value):
    (parsed,) = grammar.parse([f"x={spell(value)}"])
    assert repr(grammar.values_of(parsed)) == repr([value])


_AXES = st.dictionaries(st.sampled_from("abc"), st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True))


@budget(max_examples=40)
@given(_AXES, _AXES, _AXES)
def test_inner_keys_and_then_the_command_line_win(outer, inner, typed):
    products = [Product(tuple(axis_of(*item) for item in axes.items())) for axes in (outer, inner)]
    grid = [products[0].times(products[1])]
    for key, values in typed.items():
        grid = override(grid, key, values)
    merged = outer | inner | typed
    expected = [sorted(zip(merged, values, strict=True)) for values in itertools.product(*merged.values())]
    assert sorted(sorted(row.items()) for row in expand(grid)) == sorted(expected)
