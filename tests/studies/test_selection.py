"""The study of selection: its tasks, its measure of what was kept, and the command."""

import pytest
from helpers import byte_tokenizer
from selection_helpers import (
    NAMES,
    SYNONYM_FACT,
    SYNONYM_QUESTION,
    byte_teacher,
    document,
    fact,
    question,
    saved_embedder,
    saved_selecting,
)
from training_helpers import read_jsonl, saved_text_model, write_jsonl

from read_twice import Passage, jrt_prompt
from read_twice.cli.main import main
from read_twice.documents.answers import first_lines
from read_twice.studies.selection import methods
from read_twice.studies.selection.tasks import Need, facts_task, joined_task, word_overlap
from read_twice.text.questions import Question

ASKED = [
    Question(name, f"{document(index, [])}\n{fact(name)}", question(name), [fact(name)[-4:-1]])
    for index, name in enumerate(NAMES)
]


def test_every_need_lies_on_its_lines_and_tasks_have_their_length():
    tokenizer = byte_tokenizer()
    tasks = [
        joined_task("t", ASKED, tokenizer, None, 2),
        *(facts_task(ASKED, tokenizer, 900, c) for c in (False, True)),
    ]
    assert [len(task.cases) for task in tasks] == [10, 10, 5]
    assert all(780 < len(t.document) <= 900 for t in tasks[1:])
    for task in tasks:
        for need in (need for case in task.cases for need in case.needs):
            assert methods.was_kept(need, [Passage(task.document, "", 1)])
            assert not methods.was_kept(Need(need.texts, range(need.lines.stop, 999)), [Passage(task.document, "", 1)])
    assert word_overlap("Who is the grey doctor?", "A grey physician.") == 0.5


def test_recall_compares_every_method_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(methods, "ANSWER_TOKENS", 3)
    byte_teacher(max_position_embeddings=1100).save_pretrained(tmp_path / "teacher")
    data = write_jsonl(tmp_path / "codes.jsonl", [asked._asdict() for asked in ASKED])
    command = ["recall", saved_selecting(tmp_path / "model"), "--data", data, "--out", str(tmp_path / "out")]
    command += [
        "--device",
        "cpu",
        "--joined",
        "--facts",
        "900",
        "--limit",
        "3",
        "--full-model",
        str(tmp_path / "teacher"),
    ]
    assert main(command) == 0
    report, rows = capsys.readouterr().out, read_jsonl(tmp_path / "out/predictions.jsonl")
    assert "| selection | 3 | 100 (44 to 100) |" in report
    assert "| truncation | 3 | 0 (0 to 56) |" in report
    assert "fewest shared words | 1,3" in report
    assert "`everything` is left out of codes.jsonl" in report
    assert len(rows) == 3 * (6 + 7)
    assert (tmp_path / "out/report.png").exists()

    task, tokenizer = facts_task(ASKED, byte_tokenizer(), 900, False), byte_tokenizer(chat=True)
    last = [row for row in rows if "everything" in row["key"]][-1]
    inputs = jrt_prompt(tokenizer, task.document, f"What is the locker code of {last['id']}?", repeats=1)
    assert [last["output"]] == first_lines(byte_teacher(), tokenizer, inputs["input_ids"].tolist(), 3)
    monkeypatch.setattr(methods.Comparison, "answer", lambda *_: pytest.fail("asked again"))
    assert main(command) == 0
    assert capsys.readouterr().out == report


def test_recall_gives_a_stock_model_slots_and_reports_what_an_embedder_costs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(methods, "ANSWER_TOKENS", 1)
    asked = [*ASKED, Question("last", SYNONYM_FACT, SYNONYM_QUESTION, ["infants"])]
    data = write_jsonl(tmp_path / "codes.jsonl", [each._asdict() for each in asked])
    command = [
        "recall",
        saved_text_model("ssm", tmp_path / "m"),
        "--data",
        data,
        "--out",
        str(tmp_path / "o"),
        "--joined",
    ]
    command += ["--skip", "12", "--slots", "256", "--embedder", saved_embedder(tmp_path / "embedder")]
    assert main([*command, "--methods", "bm25", "selection", "embedder"]) == 0
    rows = read_jsonl(tmp_path / "o/predictions.jsonl")
    assert [(row["kept"], row["key_bytes"] > 0) for row in rows] == [(False, False), (True, True), (True, True)]
    assert "Keys, bytes a token" in capsys.readouterr().out
    assert main([*command[:-1], "none", "--methods", "embedder"]) == 1
    assert "needs an embedder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--joined"], "need a model that selects"),
        (["--joined", "--prompts", "jrt"], "--prompts does not apply"),
        (["--joined", "--methods", "passage", "--slots", "256"], "give --full-model"),
        (["--facts", "900", "--skip", "3"], "need --joined"),
        (["--methods", "bm25"], "need --joined, --facts or --chains"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, tmp_path, capsys):
    data = write_jsonl(tmp_path / "codes.jsonl", [ASKED[0]._asdict()])
    assert (
        main(["recall", saved_text_model("ssm", tmp_path / "m"), "--data", data, "--out", str(tmp_path / "o"), *flags])
        == 1
    )
    assert message in capsys.readouterr().err
