"""A reader as a library: its documents can be listed, replaced, removed and refreshed."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import byte_tokenizer, text_model
from selection_helpers import (
    byte_teacher,
    document,
    fact,
    question,
    saved_embedder,
    saved_selecting,
    selecting,
    tiny_embedder,
)

from read_twice import Reader
from read_twice.cli.main import main
from read_twice.documents import corpus
from read_twice.documents.embedder import Embedder
from read_twice.documents.memory import Request

TOKENIZER = byte_tokenizer(chat=True)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f").mkdir()
    for seed, name in enumerate(("Abel", "Hana", "Kofi")):
        Path(f"f/{name}.txt").write_text(document(seed, [name] * 2))


def same(reader, other):
    assert (reader.documents, reader.tokens) == (other.documents, other.tokens)
    mine, theirs = (each.prepare(Request(question("Hana"))) for each in (reader, other))
    assert (list(mine.ids), mine.sources) == (list(theirs.ids), theirs.sources)
    if mine.state is not None:
        assert torch.equal(mine.state.snapshot.last_hidden, theirs.state.snapshot.last_hidden)
    for name, blocks in getattr(getattr(other._memory, "corpus", None), "stored", {}).items():
        assert torch.allclose(torch.cat(blocks), torch.cat(reader._memory.corpus.stored[name]), atol=2e-3)


@pytest.mark.parametrize("kind", ["index", "embedded", "state", "fresh"])
def test_after_any_change_it_is_the_reader_that_a_fresh_reading_gives(kind):
    model = {"state": text_model("ssm"), "fresh": byte_teacher()}.get(kind) or selecting()
    options = {"embedder": tiny_embedder()} if kind == "embedded" else {}
    reader = Reader(model, TOKENIZER, Path("f"), **options)
    Path("f/Hana.txt").write_text("Hana has code 999.")
    same(reader.read(Path("f/Hana.txt")), Reader(model, TOKENIZER, Path("f"), **options))
    Path("f/Abel.txt").unlink(), Path("f/Zed.txt").write_text("New."), Path("f/Kofi.txt").write_text(document(5, []))
    assert sorted(reader.refresh()) == ["f/Abel.txt", "f/Kofi.txt", "f/Zed.txt"]
    same(reader, Reader(model, TOKENIZER, Path("f"), **options))
    assert reader.remove(Path("f/Kofi.txt").resolve()).refresh() == []
    same(reader, Reader(model, TOKENIZER, [Path("f/Hana.txt"), Path("f/Zed.txt")], **options))
    with pytest.raises(ValueError, match=r"There are: f/Hana\.txt"):
        reader.remove("nothing")
    with pytest.raises(ValueError, match="holds no document"):
        reader.remove("f/Hana.txt").remove("f/Zed.txt").ask("Who?")


def test_only_what_changed_is_embedded_again():
    text = "\n\n".join(map(document, range(4)))
    Path("f/long.txt").write_text(text)
    Reader(model := selecting(), TOKENIZER, Path("f"), embedder=saved_embedder("embedder")).save("index")
    Path("f/long.txt").write_text(text.replace(fact("Bianca"), "An edit of another length, near the start.", 1))
    with pytest.warns(UserWarning, match=r"earlier text of 1 of its files: f/long\.txt has changed"):
        reader = Reader.load("index", model, TOKENIZER)
    with mock.patch.object(Embedder, "encode", autospec=True, side_effect=Embedder.encode) as encode:
        reader.refresh()
    assert 0 < sum(chunk.size for call in encode.call_args_list for chunk in call.args[1]) < len(text) / 6


def test_a_saved_state_says_that_a_file_is_gone_and_cannot_forget_it_alone():
    Reader(model := text_model("ssm"), TOKENIZER, Path("f")).save("state")
    Path("f/Abel.txt").unlink()
    with pytest.warns(UserWarning, match=r"Abel\.txt is gone"):
        reader = Reader.load("state", model, TOKENIZER)
    with pytest.raises(ValueError, match="cannot forget"):
        reader.refresh()
    assert len(reader.read("More.").documents) == 4


def test_ask_keeps_what_was_finished_and_changes_a_saved_file(capsys, monkeypatch):
    ask, encode, calls = (
        ["ask", saved_selecting("model"), "--max-new-tokens", "2", "--embedder", saved_embedder("embedder")],
        Embedder.encode,
        iter(range(99)),
    )

    def interrupted(embedder, chunks):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return encode(embedder, chunks)

    def names(*flags):
        capsys.readouterr()
        assert main([*ask, "--state", "index", *flags, "--documents"]) == 0
        return [Path(name).stem for name in capsys.readouterr().out.split()]

    monkeypatch.setattr(corpus, "BATCH_TOKENS", 1)
    with mock.patch.object(Embedder, "encode", interrupted):
        assert main([*ask, "--context", "f", "--save-state", "index"]) == 130
    assert names() == ["Abel", "Hana"]
    assert names("--add", "f", "--remove", "f/Abel.txt") == ["Hana", "Abel", "Kofi"]
    Path("f/Kofi.txt").unlink()
    assert names("--refresh") == names() == ["Hana", "Abel"]

    assert main([*ask, "--state", "index", "--question", "Who won the cup?"]) == 0
    assert "Nothing in the documents matches this question well. The answer" in capsys.readouterr().err
    Path("q.txt").write_text(f"Who won the cup?\n{question('Hana')}\n")
    assert main([*ask, "--state", "index", "--questions", "q.txt", "--decline"]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["found"], first["output"], second["found"], second["sources"][0]["context"]) == (
        False,
        "",
        True,
        "Hana.txt",
    )
