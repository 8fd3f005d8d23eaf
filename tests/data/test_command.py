import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from harness.commands import score as command
from harness.core.errors import UserError
from harness.core.records import Outcome, PointRecord, SampleRecord
from harness.data.sets.gsm8k import Gsm8k
from harness.data.sets.longbench import LongBench
from tests.support.cases import cases

STORED_RUNS = Path(__file__).parents[1] / "fixtures" / "runs"
STORED_EXPORT = Path(__file__).parents[1] / "fixtures/data/export"


@pytest.fixture
def score(capsys):
    def run(*arguments):
        capsys.readouterr()
        command.score(list(map(str, arguments)))
        printed = capsys.readouterr()
        run.notes = printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def store_run(write, tmp_path):
    """Stores a point whose first output is its sample's answer and whose second is empty."""

    def store(name, dataset, method="none", status="ok"):
        records = []
        for index, sample in enumerate(dataset.load(2, 0, None).samples):
            output = "" if index else sample.answers[0]
            scored = asdict(dataset.score(sample, output))
            records.append(asdict(SampleRecord(sample.id, output_text=output, truncated=not index, **scored)))
        knobs = {f"dataset.{key}": value for key, value in dataset.knobs().items()}
        columns = {"model": "../org/m", "dataset": dataset.name, "method": method, **knobs}
        write(f"runs/{name}/point.json", [asdict(PointRecord(name, None, columns, {}, []))])
        write(f"runs/{name}/samples.jsonl", records)
        environment = json.loads(next(STORED_RUNS.glob("*/environment.json")).read_bytes())
        write(f"runs/{name}/environment.json", [environment | {"details": {}}])
        write(f"runs/{name}/outcome.json", [asdict(Outcome(status))])
        return tmp_path / "runs" / name

    return store


@pytest.mark.slow
def test_all_21_published_scores(shared_data, score):
    folder = shared_data / "longbench_pred/pred/llama2-7b-chat-4k"
    published = json.loads((folder / "result.json").read_bytes())
    assert len(published) == 21
    assert score(folder) == published
    assert "lcc: 500 outputs, 0.4% empty" in score.notes
    assert "English average over the six categories: 32.74" in score.notes


def test_the_published_length_buckets_with_the_other_matcher(shared_data, score):
    folder = shared_data / "longbench_pred/pred_e/allam"
    published, ours = json.loads((folder / "result.json").read_bytes()), score(folder, "--e", "--matcher=levenshtein")
    assert set(ours) == set(published)
    for task, buckets in published.items():
        assert (ours[task]["0-4k"], ours[task]["4-8k"]) == (buckets["0-4k"], buckets["4-8k"])
    assert score(folder, "--e")["lcc"] != ours["lcc"]


def test_runs_are_scored_again_and_exported(shared_data, store_run, score, tmp_path):
    for task in ("trec", "lcc"):
        point = store_run(task, LongBench(str(shared_data / "longbench"), task=task))
    store_run("broken", LongBench(str(shared_data / "longbench")), status="failed")
    store_run("other", LongBench(str(shared_data / "longbench"), task="lcc"), method="lossy")
    assert score(point) == {"lcc": 50}
    by_setting = score(tmp_path / "runs")
    assert list(by_setting.values()) == [{"lcc": 50}, {"lcc": 50, "trec": 50}]
    assert "left out: broken is failed" in score.notes
    assert f"{next(iter(by_setting))} is method=lossy\n" in score.notes
    export = [str(tmp_path / "runs"), "-o", str(tmp_path / "out")]
    command.export(export)
    assert score(tmp_path / "out") == {f"pred/{name}": scores for name, scores in by_setting.items()}
    assert "trec: 2 outputs, 50.0% empty, 50.0% truncated" in score.notes

    command.export(export)
    (file,) = (tmp_path / "out").glob("pred/*/trec.jsonl")
    assert {"pred", "answers", "all_classes", "length"} <= set(json.loads(file.read_bytes().splitlines()[0]))
    file.write_text("mine")
    with pytest.raises(UserError, match="--force"):
        command.export(export)
    assert file.read_text() == "mine"
    command.export([*export, "--force"])
    assert score(file.parent)["trec"] == 50


def test_a_run_takes_another_scorer(shared_data, store_run, score, tmp_path):
    point = store_run("maths", Gsm8k(str(shared_data / "gsm8k")))
    assert score(point) == {"gsm8k": 50}
    assert score(point, "--scorer", "gsm8k_strict") == {"gsm8k": 0}
    with pytest.raises(UserError, match="no finished point of dataset=longbench"):
        command.export([str(point), "-o", str(tmp_path / "out")])


def test_a_stored_export_opens_and_a_newer_one_is_refused(score, tmp_path):
    assert score(STORED_EXPORT, "--e") == {"hotpotqa": {"0-4k": 66.67, "4-8k": None, "8k+": 0}}
    shutil.copytree(STORED_EXPORT, tmp_path / "newer")
    (tmp_path / "newer/harness.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        score(tmp_path / "newer")


@cases(
    ("name", "row", "options", "message"),
    {
        "misspelt task": ("qaspr.jsonl", {}, [], "qaspr.jsonl: unknown LongBench task 'qaspr': did you mean 'qasper'"),
        "no prediction": ("qasper.jsonl", {"answers": ["a"]}, [], "qasper.jsonl:1: no column 'pred'"),
        "no answers": ("qasper.jsonl", {"pred": "a", "answers": []}, [], "qasper.jsonl:1: 'answers' is empty"),
        "no classes": (
            "trec.jsonl",
            {"pred": "a", "answers": ["a"], "all_classes": None},
            [],
            "trec.jsonl:1: 'all_classes' is",
        ),
        "no length": ("qasper.jsonl", {"pred": "a", "answers": ["a"]}, ["--e"], "--e needs the 'length'"),
        "no predictions": ("notes.txt", {}, [], "neither points nor"),
        "unknown matcher": ("notes.txt", {}, ["--matcher", "other"], "invalid choice"),
    },
)
def test_refusals(write, tmp_path, score, name, row, options, message):
    write(name, [row])
    with pytest.raises(UserError, match=message):
        score(tmp_path, *options)
