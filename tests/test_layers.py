"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
METHODS = {path.stem for path in (ROOT / "methods").iterdir() if not path.name.startswith("_")}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield path.relative_to(ROOT), node.module.split(".")
            elif isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name.split(".")) for alias in node.names)


def test_the_harness_imports_no_method():
    assert [path for path, module in imports("harness") if module[0] == "methods"] == []


def test_a_method_imports_no_other_and_only_the_engine_s_public_face():
    assert len(METHODS) >= 5
    for path, module in imports("methods"):
        assert module[0] != "methods" or module[1] == path.parts[1], path
        assert module[:2] != ["harness", "engine"] or len(module) == 2, path


def test_the_engine_knows_nothing_of_launching_or_reporting():
    later = {"plan", "launch", "results", "report", "cli"}
    assert [path for path, module in imports("harness/engine") if module[0] == "harness" and module[1] in later] == []


def test_planning_parsing_and_plotting_import_no_torch():
    code = """
import sys, harness.commands.main, harness.commands.api, harness.commands.report, harness.commands.parse
import harness.commands.plot, harness.commands.table, harness.commands.tune, harness.plan, harness.core.registry
harness.core.registry.methods()
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_kernels_is_no_package():
    assert list((ROOT / "kernels").rglob("*.py")) == []
