import json
import tracemalloc
from collections import Counter
from itertools import pairwise

import pytest

from harness.core.errors import UserError
from harness.data.sets.gsm8k import Gsm8k
from harness.data.sets.longchat import LongChat
from harness.data.sets.ms_marco import MsMarco
from harness.data.sets.multi_news import MultiNews
from harness.data.sets.sharegpt import ShareGpt
from harness.data.sets.spec_bench import SpecBench
from harness.data.sets.squad_v2 import SquadV2


@pytest.fixture
def local(shared_data, monkeypatch):
    monkeypatch.setenv("HARNESS_DATA", str(shared_data))
    return shared_data


def conversation(*turns):
    return {"id": "c", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def test_sharegpt_mends_what_it_can_and_counts_the_rest(write, load):
    untidy = [("system", "s"), ("gpt", "g"), ("human", "a"), ("Human", "b"), ("gpt", " "), ("gpt", "c"), ("user", "d")]
    rows = [conversation(*untidy), conversation(), conversation(("human", "\ud83d")), conversation(("human", "e"))]
    loaded = load(ShareGpt(write("a.json", json.dumps(rows)), turns="all"))
    assert [(sample.history, sample.question) for sample in loaded.samples] == [
        ((), "a\n\nb"),
        ((("user", "a\n\nb"), ("assistant", "c")), "d"),
        ((), "e"),
    ]
    assert len({sample.id for sample in loaded.samples}) == 3
    assert loaded.figures == {"data_source": "local", "skipped_rows": 2, "skipped_turns": 4, "merged_turns": 1}


def test_real_conversations_replay_in_order(local, load):
    rows = json.loads((local / "sharegpt/sharegpt_v3_sample.json").read_bytes())
    asked = [[turn["value"] for turn in row["conversations"] if turn["from"] == "human"] for row in rows]
    first = load(ShareGpt())
    assert [sample.question for sample in first.samples] == [turns[0] for turns in asked if turns]
    assert first.figures["skipped_rows"] == asked.count([]) > 0
    for earlier, later in pairwise(load(ShareGpt(turns="all", shuffle=True), 100).samples):
        assert not later.history or later.history[:-1] == (*earlier.history, ("user", earlier.question))


@pytest.mark.parametrize("shuffle", [False, True])
def test_ten_conversations_of_a_large_file_take_little_memory(write, shuffle):
    dataset = ShareGpt(write("a.json", json.dumps([conversation(("human", "x" * 20_000))] * 2000)), shuffle=shuffle)
    tracemalloc.start()
    try:
        dataset.identity(10, 0)
        assert len(dataset.load(10, 0, None).samples) == 10
        assert tracemalloc.get_traced_memory()[1] < 8e6  # of 40 MB
    finally:
        tracemalloc.stop()


def test_gsm8k_shots_are_the_shared_context(local, load):
    zero, few = load(Gsm8k()).samples, load(Gsm8k(shots=3), 2).samples
    solutions = [json.loads(line)["answer"] for line in (local / "gsm8k/test.jsonl").read_bytes().splitlines()]
    assert [sample.answers for sample in zero] == [(text.split("#### ")[1].replace(",", ""),) for text in solutions]
    assert (zero[0].chat, zero[0].context, few[0].chat, few[0].stop) == (True, "", False, ("Question:",))
    assert few[0].context == few[1].context
    assert few[0].context.count("\n#### ") == 3
    with pytest.raises(UserError, match="has only 16 rows"):
        load(Gsm8k(shots=17))


def test_gsm8k_reports_both_readings(local, load):
    (flexible,), (strict,) = load(Gsm8k(), 1).samples, load(Gsm8k(scorer="strict"), 1).samples
    scored = Gsm8k().score(flexible, "She makes $18.")
    assert scored.score == 100
    assert scored.figures == {"flexible_score": 100, "strict_score": 0, "unparsed_rate": 0, "strict_unparsed_rate": 1}
    assert Gsm8k().score(strict, "She makes $18.").score == 0
    assert Gsm8k().score(flexible, "No idea").figures["unparsed_rate"] == 1


def test_spec_bench_takes_its_subtasks_in_turn(local, load):
    assert len(load(SpecBench()).samples) == 480
    assert set(Counter(sample.category for sample in load(SpecBench(), 12).samples).values()) == {2}
    assert [len(load(SpecBench(category=name)).samples) for name in ("mt_bench", "coding", "rag")] == [80, 10, 80]
    with pytest.raises(UserError, match="did you mean 'summarization'"):
        SpecBench(category="summarisation").identity(None, 0)


def test_a_later_turn_follows_the_files_reply(write, load):
    rows = [{"question_id": 1, "turns": ["a", "b"], "reference": ["x", "y"]}, {"question_id": 2, "turns": ["c", "d"]}]
    loaded = load(SpecBench(write("q.jsonl", rows), turns="all"))
    assert [(sample.id, sample.history, sample.question) for sample in loaded.samples] == [
        ("1/0", (), "a"),
        ("1/1", (("user", "a"), ("assistant", "x")), "b"),
        ("2/0", (), "c"),
    ]
    assert loaded.figures["skipped_turns"] == 1


def test_longchat_keeps_the_record_apart_from_the_question(local, load):
    row = json.loads((local / "cachegen/longchat.jsonl").read_bytes().splitlines()[0])
    (plain,), (wrapped,) = load(LongChat(), 1).samples, load(LongChat(chat=True), 1).samples
    assert plain.context + plain.question == row["prompt"]
    assert "What is the first topic" in plain.question
    assert row["prompt"].endswith(f"questions. USER: {wrapped.context}{wrapped.question} ASSISTANT:")
    assert [LongChat().score(plain, topic.lower()).score for topic in row["label"][:2]] == [100, 0]


def test_squad_in_its_authors_layout(write, tmp_path, load):
    questions = [
        {"id": "a", "question": "Who?", "answers": [{"text": "Ann Lee"}]},
        {"id": "b", "question": "When?", "answers": []},
    ]
    write("dev-v2.0.json", json.dumps({"data": [{"paragraphs": [{"context": "Ann Lee did.", "qas": questions}]}]}))
    known, unknown = load(SquadV2(str(tmp_path))).samples
    assert known.context == unknown.context == "Passage: Ann Lee did.\n\n"
    scored = SquadV2().score(known, "Ann")
    assert (scored.score, scored.figures) == (pytest.approx(200 / 3), {"exact_score": 0})
    outputs = ("Unanswerable.", "Ann, or unanswerable", "")
    assert [SquadV2().score(unknown, output).score for output in outputs] == [100, 0, 0]


def test_ms_marco_skips_queries_without_an_answer(write, load):
    row = {"query": "why", "passages": [{"passage_text": "one"}, {"passage_text": "two"}]}
    rows = [row | {"answers": answers} for answers in ([], ["No Answer Present."], ["It is so"])]
    loaded = load(MsMarco(write("a.jsonl", rows)))
    (sample,) = loaded.samples
    assert (sample.context, loaded.figures["skipped_rows"]) == ("Passage 1: one\n\nPassage 2: two\n\n", 2)
    assert MsMarco().score(sample, "it is SO").score == pytest.approx(100)


def test_multi_news_as_paired_lines_and_as_rows(write, tmp_path, load):
    write("test.src.cleaned", "aNEWLINE_CHARb ||||| c |||||\r\n\r\n")
    write("test.tgt", "\ufeff– Short.\r\nLost.\r\n")
    rows = write(
        "rows.jsonl", [{"document": "a\nb ||||| c", "summary": "Short."}, {"document": "", "summary": "Lost."}]
    )
    loaded = load(MultiNews(str(tmp_path)))
    assert loaded == load(MultiNews(rows))
    assert [(s.context, s.answers) for s in loaded.samples] == [("Article 1:\na\nb\n\nArticle 2:\nc\n\n", ("Short.",))]
    write("test.tgt", "1\n2\n3\n")
    with pytest.raises(UserError, match="one lacks line 3"):
        load(MultiNews(str(tmp_path)))


def test_a_missing_folder_is_refused(monkeypatch):
    with pytest.raises(UserError, match="nowhere does not exist"):
        Gsm8k("nowhere").validate()
    monkeypatch.setenv("HARNESS_DATA", "nowhere")
    with pytest.raises(UserError, match="HARNESS_DATA is nowhere"):
        Gsm8k().validate()
