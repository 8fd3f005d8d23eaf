from harness.commands.doctor import doctor
from harness.core import registry
from harness.engine import Row


def test_a_missing_compiler_stops_only_one_method(capsys, monkeypatch):
    chosen = {name: registry.methods()[name] for name in ("banditspec", "cachegen", "expert_cache", "knorm", "snapkv")}
    monkeypatch.setattr(registry, "methods", lambda: chosen)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert doctor([]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("cachegen on cpu: FAILED: no C++ compiler") for line in lines)
    assert {f"{name} on cpu: ok" for name in ("banditspec", "expert_cache", "knorm", "snapkv")} <= set(lines)


def test_a_method_that_changes_tokens_fails(capsys, monkeypatch):
    prompt_cache = registry.methods()["prompt_cache"]
    monkeypatch.setattr(registry, "methods", lambda: {"prompt_cache": prompt_cache})
    monkeypatch.setattr(Row, "skip", lambda row, count: setattr(row, "pending", row.pending[-1:]))
    assert doctor([]) == 1
    assert "prompt_cache on cpu: FAILED: its tokens differ" in capsys.readouterr().out
