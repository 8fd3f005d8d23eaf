"""The command's flags and displays."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from harness.commands.main import dispatch
from harness.core.errors import UserError
from harness.core.paths import shipped


@pytest.fixture
def harness(desk, capsys):
    def run(*arguments):
        assert not dispatch(list(arguments))
        return capsys.readouterr().out

    return run


def test_help_shows_commands_groups_and_keys(harness):
    shown = harness("--help")
    assert all(
        text in shown for text in ("harness status", "smollm2-135m", "longbench", "cache_rate", "max_new_tokens")
    )


def test_cfg_job_shows_the_config_that_would_run(desk, harness):
    arguments = ("rate=0.25", "dataset=tasks", "model.id=./dense", "max_new_tokens=${limit}", "limit=3")
    config = yaml.safe_load(harness(*desk.flags, *arguments, "--cfg", "job", "--resolve"))
    assert config["rate"] == config["trim"]["rate"] == 0.25 and config["max_new_tokens"] == 3
    assert config["dataset"] == {"name": "tasks", "task": "first"}
    assert config["model"]["chat_template"] is None
    with pytest.raises(UserError, match=r"trim\.window must be of type int"):
        harness(*desk.flags, "trim.window=wide", "--cfg", "job")


def test_a_dry_run_lists_a_files_points_without_m_and_writes_nothing(desk, harness):
    desk.write("s.yaml", "rate: [0.25, 0.5]")
    *points, total = harness(*desk.flags, "sweep=s.yaml", "dry_run=true").splitlines()
    assert [line.split()[1:] for line in points] == [
        ["new", "none"],
        *(["new", "trim", f"rate={r}"] for r in (0.25, 0.5)),
    ]
    assert total.startswith("3 points in results/runs: 0 done, 3 to run")
    assert not (desk.folder / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=1,2", "add -m"),
        ("stauts", "did you mean 'status'?"),
        ("--limit 3", "unknown option --limit"),
        ("--config-dir absent", "not a folder"),
        ("--config-name absent", "absent"),
        ("-m hydra/sweeper=basic", "harness's own sweeper"),
        ("list model", "did you mean 'models'?"),
        ("list zzzz", "`harness list` shows them all"),
        ("status absent", "no results folder"),
    ],
)
def test_misuse_is_refused(harness, arguments, message):
    with pytest.raises(UserError, match=message.replace("?", r"\?")):
        harness(*arguments.split())


def test_list_shows_plugins_and_their_knobs(desk, harness):
    desk.write("conf/sweeps/own.yaml", "description: My grid\nsizes: {tiny: {limit: 1}}")
    shown = harness("list", "methods", "datasets", "models", "sweeps", "plugins=[knobs.py]", "--config-dir", "conf")
    for text in ("Keeps less.", "trim.window=8", "rate is short for trim.rate", "dataset.task=first", "./sparse"):
        assert text in shown
    assert "My grid" in shown and "size=tiny" in shown and "Prune(" not in shown


@pytest.mark.slow
def test_list_is_an_overview_with_detail_by_name(desk, harness, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    overview = harness("list", "plugins=[knobs.py]")
    assert "Keeps less." in overview and "trim.window" not in overview
    assert len(overview.splitlines()) < 100
    assert "trim.window=8\n      This many tokens vote.\n" in harness("list", "trim", "plugins=[knobs.py]")
    assert harness("list", "rate", "plugins=[knobs.py]") == "method=trim\n  trim.rate=0.5\n      This share stays.\n"
    assert {"method=snapkv", "sweep=snapkv"} <= set(harness("list", "snapkv").splitlines())
    assert {"  batch_size=1", "  model.id=(required)"} <= set(harness("list", "keys").splitlines())


@pytest.mark.slow
def test_every_shipped_sweep_plans_at_every_size_without_torch_or_a_network(tmp_path):
    program = """
import sys
from harness.plan import plan_points
for name, size in zip(sys.argv[1::2], sys.argv[2::2]):
    assert plan_points([f"sweep={name}", f"size={size}", "dry_run=true"])
assert not {"torch", "transformers"} & set(sys.modules)
"""
    files = {path.stem: yaml.safe_load(path.read_text()) for path in shipped("sweeps").glob("*.yaml")}
    arguments = [
        word for name, grid in files.items() for size in grid["sizes"].keys() - {"llamacpp"} for word in (name, size)
    ]
    assert arguments
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, env=offline, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_one_adapter_imports_hydra_and_one_file_its_private_modules():
    package = shipped("conf").parent / "harness"
    sources = {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}
    users = {path for path, text in sources.items() if re.search(r"^\s*(from|import) hydra\b", text, re.MULTILINE)}
    assert {str(path.parent) for path in users} == {"commands/hydra"}
    assert [path.name for path in users if "hydra._internal" in sources[path]] == ["internals.py"]
