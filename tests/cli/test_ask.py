"""`read-twice ask`."""

import io
import json
from pathlib import Path

import pytest
from document_helpers import pdf
from helpers import KINDS, byte_tokenizer, text_model
from hybrid_models import text_hybrid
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
from study_helpers import FACTS
from training_helpers import read_jsonl, saved_text_model, write_jsonl

from read_twice import Reader, jrt_prompt
from read_twice.cli.main import main

DOCUMENT = "Café rules\n\nWe open at nine.\n"


@pytest.fixture
def folder(tmp_path, request):
    model = text_model(getattr(request, "param", "jrt"))
    model.save_pretrained(tmp_path)
    byte_tokenizer(chat=True).save_pretrained(tmp_path)
    (tmp_path / "document.txt").write_text(DOCUMENT, "utf-8")
    return tmp_path


def ask(folder, *extra):
    arguments = ["--context", str(folder / "document.txt"), "--question", "When?", "--max-new-tokens", "9"]
    return main(["ask", str(folder), "--device", "cpu", *arguments, *extra])


@pytest.mark.parametrize("folder", KINDS, indirect=True)
def test_ask_streams_the_greedy_answer_however_the_file_is_saved(folder, request, capsys):
    tokenizer = byte_tokenizer(chat=True)
    model = text_model(request.node.callspec.params["folder"])
    answer = model.generate(**jrt_prompt(tokenizer, DOCUMENT, "When?"), max_new_tokens=9)[0, -9:]
    for encoding, extra in (("utf-8", []), ("utf-8-sig", []), ("utf-16", ["--encoding", "utf-16"])):
        (folder / "document.txt").write_text(DOCUMENT, encoding, newline="\r\n")
        assert ask(folder, "--reread", "--no-decline", *extra) == 0
        assert capsys.readouterr().out == tokenizer.decode(answer, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    ("content", "message"), [(DOCUMENT.encode("cp1252"), "--encoding"), (b" \n", "is empty"), (b"a\0b\0", "binary")]
)
def test_ask_names_a_bad_document(folder, content, message, capsys):
    (folder / "document.txt").write_bytes(content)
    assert ask(folder) == 1
    assert message in capsys.readouterr().err


def test_ask_names_what_is_missing(folder, capsys):
    for filename, message in (("tokenizer", "--tokenizer"), ("document", "document.txt")):
        for path in folder.glob(f"{filename}*"):
            path.unlink()
        assert ask(folder) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["ssm", "jrt"])
def test_ask_answers_many_questions_from_a_saved_state(kind, tmp_path, capsys):
    (file := tmp_path / "document.txt").write_text("The owl is grey.\n")
    state, questions = str(tmp_path / "state.safetensors"), write_jsonl(tmp_path / "questions.jsonl", FACTS)
    ask = ["ask", saved_text_model(kind, tmp_path / "model"), "--max-new-tokens", "5", "--device", "cpu"]
    context = ["--context", str(file)]

    def outputs(*extra):
        assert main([*ask, "--questions", questions, *extra]) == 0
        printed = capsys.readouterr()
        assert "Accuracy on 3" in printed.err
        return [json.loads(line)["output"] for line in printed.out.splitlines()]

    assert main([*ask, *context, "--save-state", state]) == 0
    once, twice = outputs("--state", state), outputs("--state", state, *context, "--repeats", "2")
    assert once == outputs(*context, "--batch-size", "1")
    assert len(twice) == 3
    if kind == "ssm":
        assert (once, twice) == (outputs(*context, "--reread", "--repeats", "1"), outputs(*context, "--reread"))
    (plain := tmp_path / "plain.txt").write_bytes(b"\xef\xbb\xbfWhat is the owl?\r\n\r\n")
    assert main([*ask, "--state", state, "--questions", str(plain), "--out", str(tmp_path / "out.jsonl")]) == 0
    assert read_jsonl(tmp_path / "out.jsonl") == [
        {"question": "What is the owl?", "output": once[0], "found": None, "sources": []}
    ]
    for extra, message in (
        ([*context, "--save-state", state], "already exists"),
        (["--state", state, "--question", "Hm?", "--repeats", "2"], "give --context beside --state"),
        (["--state", state, "--question", "Hm?", "--context", questions], "another document"),
        (["--question", "Hm?"], "Name the document"),
        (context, "needs a terminal"),
        (["--context", "", "--question", "Hm?"], "Name the document"),
        (["--state", f"{state}3", "--question", "Hm?"], "Write it with"),
        ([*context, "--question", "Hm?", "--sources"], "Give --slots"),
        ([*context, "--questions", questions, "--save-state", f"{state}2", "--out", f"{state}2"], "name one file"),
    ):
        assert main([*ask, *extra]) == 1
        assert message in capsys.readouterr().err


def test_a_model_that_selects_gives_its_sources(tmp_path, capsys, monkeypatch):
    (tmp_path / "codes.txt").write_text(document(), "utf-8-sig", newline="\r\n")
    (tmp_path / "questions.txt").write_text(f"{question('Bianca')}\n{question('Hana')}\n")
    ask = ["ask", saved_selecting(tmp_path / "model"), "--max-new-tokens", "3", "--device", "cpu"]
    context, state = ["--context", str(tmp_path / "codes.txt")], str(tmp_path / "state")

    def printed(*extra):
        assert main([*ask, *extra]) == 0
        return capsys.readouterr().out

    many = ["--questions", str(tmp_path / "questions.txt")]
    lines = printed(*context, *many, "--save-state", state)
    assert lines == printed("--state", state, *many) == printed(*context, *many, "--reread")
    records = [json.loads(line) for line in lines.split("\n")[:-1]]
    assert [[(s["text"], s["line"]) for s in r["sources"]] for r in records] == [
        [(fact("Bianca"), 7)],
        [(fact("Hana"), 31)],
    ]
    one = printed("--state", state, "--question", question("Hana"), "--sources")
    assert one == f"{records[1]['output']}\n  [{context[1]}:31]\n    {fact('Hana')}\n"
    cut = json.loads(printed(*context, *many, "--max-length", "200", "--repeats", "1").split("\n")[0])["sources"]
    assert len(cut) == 1
    assert document().startswith(cut[0]["text"])
    assert 100 < len(cut[0]["text"]) < 200

    typed = io.StringIO(f"{question('Hana')}\n{'Why? ' * 90}\n{question('Emil')}\n\nNever asked?\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    talk = printed("--state", state, "--sources")
    assert talk.startswith(f"> {one}> > ")
    assert fact("Emil") in talk
    assert talk.count("> ") >= 4
    assert typed.read()


def test_a_hybrids_saved_state_answers_as_a_fresh_prompt(folder, capsys):
    text_hybrid("granitemoehybrid").save_pretrained(folder)
    state = str(folder / "state.safetensors")
    assert ask(folder, "--repeats", "1") == 0
    fresh = capsys.readouterr().out
    assert ask(folder, "--save-state", state) == ask(folder, "--state", state) == 0
    assert capsys.readouterr().out == 2 * fresh
    assert fresh.strip()


@pytest.mark.parametrize("extra", [[], ["--repeats", "2"], ["--reread"]])
@pytest.mark.filterwarnings("ignore:This text is longer")
def test_repeated_flags_are_honoured_and_both_kinds_of_question_answer_alike(folder, extra, monkeypatch, capsys):
    def printed(flags):
        assert main(["ask", *flags.split(), "--max-new-tokens", "6", *extra]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(folder)
    for name, text in {"a": "One.", "b": "Two.", "c": "Six.", "q.txt": "When?", "r.txt": "Wherefore?"}.items():
        (folder / name).write_text(text)
    lines = printed(". --context a b --context c --questions q.txt --questions r.txt").split("\n")[:-1]
    first, second = (json.loads(line)["output"] for line in lines)
    streamed = printed("--context a --context b c . --question When? --question Wherefore?")
    assert streamed == f"> When?\n{first}\n> Wherefore?\n{second}\n"
    model, tokenizer = text_model("jrt"), byte_tokenizer(chat=True)
    if extra == ["--reread"]:
        ids = model.generate(**jrt_prompt(tokenizer, "One.\n\nTwo.\n\nSix.", "When?"), max_new_tokens=6)[0, -6:]
        assert first == tokenizer.decode(ids, skip_special_tokens=True)
    else:
        reader = Reader(model, tokenizer, ["One.", "Two.", "Six."])
        assert first == reader.ask("When?", repeats=2 if extra else 1, max_new_tokens=6).text


@pytest.mark.parametrize("extra", [[], ["--reread"]])
def test_sources_in_a_folder_name_their_file_and_page(extra, tmp_path, monkeypatch, capsys):
    pytest.importorskip("pypdfium2")
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "f").mkdir()
    (folder / "a.txt").write_text("\n\n" + document(0, NAMES[:6]))
    (folder / "b.pdf").write_bytes(pdf("A cover.", fact("Hana")))
    (folder / "q.txt").write_text(f"{question('Bianca')}\n{question('Hana')}")
    ask = ["ask", saved_selecting(tmp_path / "model"), "--max-new-tokens", "1", "--context", "f", *extra]
    assert main([*ask, "--questions", "f/q.txt", "--out", "out.jsonl"]) == 0
    assert "Read 2 in f, and skipped 1" in capsys.readouterr().err
    places = [[(s["document"], s["line"], s["page"]) for s in r["sources"]] for r in read_jsonl(Path("out.jsonl"))]
    assert places == [[("f/a.txt", 9, None)], [("f/b.pdf", 1, 2)]]
    (folder / "q.txt").unlink()
    assert main([*ask, "--question", question("Hana"), "--sources"]) == 0
    assert capsys.readouterr().out.endswith(f"  [f/b.pdf, page 2]\n    {fact('Hana')}\n")


def test_ctrl_c_keeps_the_finished_answers_and_ends_no_conversation(folder, monkeypatch, capsys):
    def interrupted(self, questions, **options):
        if "Stop?" in questions:
            raise KeyboardInterrupt
        return answer(self, questions, **options)

    answer = Reader.ask
    monkeypatch.setattr(Reader, "ask", interrupted)
    monkeypatch.chdir(folder)
    (folder / "q.txt").write_text("One?\nTwo?\nStop?\nFour?\n")
    ask = ["ask", ".", "--context", "document.txt", "--max-new-tokens", "2"]
    assert main([*ask, "--questions", "q.txt", "--batch-size", "2", "--out", "new/out.jsonl"]) == 130
    assert [record["question"] for record in read_jsonl(folder / "new" / "out.jsonl")] == ["One?", "Two?"]
    assert "holds the first 2 of 4" in capsys.readouterr().err
    typed = io.StringIO("Stop?\nOne?\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    assert main(ask) == 0
    assert not typed.read()


def test_a_transformer_refuses_a_document_beyond_its_positions_and_the_cure_works(folder, capsys):
    byte_teacher(max_position_embeddings=100).save_pretrained(folder)
    (folder / "document.txt").write_text(document())
    assert ask(folder) == 1
    assert "more than the 100 tokens" in capsys.readouterr().err
    assert ask(folder, "--max-length", "91") == 0
    assert ask(folder, "--slots", "90", "--question", question("Hana"), "--sources") == 0
    assert "Hana" in capsys.readouterr().out.rpartition("document.txt:")[2]


def test_a_saved_index_opens_with_its_own_slots_and_embedder(folder, capsys):
    byte_teacher().save_pretrained(folder)
    (folder / "document.txt").write_text(f"{document()}\n\n{SYNONYM_FACT}")
    state, flags = str(folder / "index"), ["--slots", "256", "--embedder", saved_embedder(folder / "embedder")]
    assert ask(folder, *flags, "--save-state", state) == 0
    assert main(["ask", str(folder), "--state", state, "--question", SYNONYM_QUESTION, "--sources"]) == 0
    assert capsys.readouterr().out.endswith(f"    {SYNONYM_FACT}\n")


def test_a_fresh_prompt_cites_a_repeated_clause_where_it_stands(tmp_path, capsys):
    for name, text in (("a", "Hana has code 149 now, or so they say."), ("b", document())):
        (tmp_path / name).write_text(text.replace("Hana has code 149 now", "Zzz, Hana has code 149."))
    files = [str(tmp_path / name) for name in "ab"]
    command = ["ask", saved_selecting(tmp_path / "model"), "--context", *files, "--question", question("Hana")]
    assert main([*command, "--layout", "question_first", "--sources", "--max-new-tokens", "1"]) == 0
    assert capsys.readouterr().out.endswith(f"  [{files[1]}:31]\n    {fact('Hana')}\n")
