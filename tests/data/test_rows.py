import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.errors import UserError
from harness.data import rows
from harness.data.rows import parse_rows, read_rows

CLEAN = [("Zoë, {x}", "1"), ('say "a;b"\nagain', "2")]
CSV = 'prompt,answer\n"Zoë, {x}",1\n"say ""a;b""\nagain",2\n'
OBJECTS = [{"prompt": prompt, "answer": int(answer)} for prompt, answer in CLEAN]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def pairs(path):
    return [(row.text("prompt"), row.text("answer")) for row in read_rows(path, ["prompt"])]


SAVED = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": 'PROMPT ; Answer\nZoë, {x};1\n"say ""a;b""\nagain";2',
    "tabs.tsv": 'prompt\tanswer\nZoë, {x}\t1\n"say ""a;b""\nagain"\t2\n',
    "titled.csv": "sep=,\nMy prompts, March\n,\n" + CSV + ",\n\n",
    "titled-as-a-column.csv": "Prompt\n\n" + CSV,
    "spare-column.csv": 'prompt,answer,\n"Zoë, {x}",1,\nprompt,answer,\n"say ""a;b""\nagain",2\n',
    "clean.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"'),
    "array.json": "\ufeff" + json.dumps(OBJECTS, indent=2),
    "lines.json": LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_rows(write, name):
    assert pairs(write(name, SAVED[name])) == CLEAN


def test_parquet(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == CLEAN


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "\ufeffone, two\r\n\r\n{three}"), ("a.csv", "prompt\none, two\n{three}\n")]
)
def test_a_lone_column_keeps_its_commas(write, name, content):
    assert [row.text("prompt") for row in read_rows(write(name, content), ["prompt"])] == ["one, two", "{three}"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "cut\n', r"a.jsonl:4: broken JSON"),
        ("a.jsonl", LINES + '{"text": "x"}\n', r"a.jsonl:3: no column 'prompt'; found 'text'"),
        ("a.jsonl", '"x"\n', r"a.jsonl:1: expected a JSON object"),
        ("a.jsonl", json.dumps(OBJECTS), r"a.jsonl:1: .* must end in .json"),
        ("a.jsonl", '{"prompt": ["x"]}', r"a.jsonl:1: 'prompt' must be text"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', r"a.jsonl:1: 'prompt' holds half"),
        ("a.jsonl", '{"prompt": "x", "Prompt": "y"}', r"a.jsonl:1: .* have the same name"),
        ("a.json", '[\n{"prompt": "x", "answer": 1},\n{"prompt":\n oops}]', r"a.json:4: broken JSON"),
        ("a.json", '[\n{"prompt": "x", "answer": 1},\n', r"a.json:3: .* before the closing \]"),
        ("a.csv", CSV + "x,3,more\n", r"a.csv:5: 3 cells where the header has 2: quote"),
        ("a.csv", CSV + '"open,3\nx,4\n', r"a.csv:5: broken quotes"),
        ("a.csv", CSV + ",3\n", r"a.csv:5: 'prompt' is empty"),
        ("a.csv", "Title\ntext;answer\nx;1\n", r"a.csv:2: no column 'prompt'; found 'text', 'answer'"),
        ("a.csv", "prompt,prompt\nx,y\n", r"a.csv:1: two columns are named 'prompt'"),
        ("a.csv", "prompt,answer\n", r"a.csv has no rows"),
        ("a.csv", CSV.encode("cp1252"), r"a.csv is not UTF-8"),
        ("a.parquet", CSV, r"a.parquet is not a sound Parquet file"),
        ("a.xlsx", CSV, r"a.xlsx: cannot tell its format"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_cause(write, name, content, message):
    with pytest.raises(UserError, match=message):
        pairs(write(name, content))


def test_a_cell_may_spell_a_list(write):
    cells = ['"[""a"", ""b""]"', "\"['a', 'b']\"", "[1] is a note", "[]", "['a' 'b']"]
    *sound, broken = read_rows(write("a.csv", "n,answers\n" + "".join(f"0,{cell}\n" for cell in cells)), ["answers"])
    assert [row.texts("answers") for row in sound] == [("a", "b"), ("a", "b"), ("[1] is a note",), ()]
    with pytest.raises(UserError, match="broken list"):
        broken.texts("answers")


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3))


@given(
    st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), min_size=1, max_size=5),
    st.integers(1, 40),
    st.sampled_from([None, 1]),
)
def test_streamed_json_equals_the_whole_file_wherever_chunks_end(objects, chunk, indent):
    text = json.dumps(objects, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_CHUNK_CHARACTERS", chunk)
        found = list(parse_rows(io.StringIO(text), "a.json", []))
    assert [row.values for row in found] == objects
    starts = [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(" {")]
    assert [row.where for row in found] == [f"a.json:{line}" for line in starts or [1] * len(objects)]


@given(st.lists(st.from_regex(r'x[a ,;|\t"\n]{0,8}', fullmatch=True), min_size=1), st.sampled_from(",;\t|"))
def test_csv_reads_what_the_standard_library_writes(texts, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([("n", "prompt"), *enumerate(texts)])
    file.seek(0)
    assert [row.text("prompt") for row in parse_rows(file, "a.csv", ["prompt"])] == texts
