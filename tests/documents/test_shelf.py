"""A reader as a library: its documents can be listed, replaced, removed and refreshed."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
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
    assert (sorted(reader.refresh()), reader.stale) == (["f/Kofi.txt", "f/Zed.txt"], {"f/Abel.txt": "missing"})
    reader.remove("f/Abel.txt")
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
    with mock.patch.object(Embedder, "encode", autospec=True, side_effect=Embedder.encode) as encode:
        Reader.load("index", model, TOKENIZER)
    assert 0 < sum(chunk.size for call in encode.call_args_list for chunk in call.args[1]) < len(text) / 6


def test_a_saved_state_reads_its_files_again_or_refuses():
    Reader(model := text_model("ssm"), TOKENIZER, Path("f")).save("state")
    Path("f/Hana.txt").write_text("Hana has code 999.")
    same(Reader.load("state", model, TOKENIZER), Reader(model, TOKENIZER, Path("f")))
    Path("f/Abel.txt").unlink()
    with pytest.raises(ValueError, match="Restore that file"):
        Reader.load("state", model, TOKENIZER)


def source_of(index, name="Hana"):
    return Reader.load(index, selecting(), TOKENIZER).ask(question(name), max_new_tokens=1).sources[0]


@pytest.mark.filterwarnings("ignore:Not read")
def test_a_missing_or_unreadable_file_keeps_its_text_and_is_marked():
    Reader(selecting(), TOKENIZER, Path("f")).save("index")
    Path("f/Hana.txt").write_bytes(b"\xff\0")
    for fault in ("unreadable", "missing"):
        with pytest.warns(UserWarning, match=f"is {fault}"):
            source = source_of("index")
        assert (source.text, source.stale) == (fact("Hana"), fault)
        shutil.rmtree("f", ignore_errors=True)


def test_paths_follow_links_copies_and_renamings(tmp_path_factory):
    Path("link").symlink_to("f")
    Reader(selecting(), TOKENIZER, Path("link")).save("index")
    copy = shutil.copytree(".", tmp_path_factory.mktemp("copy") / "project", symlinks=True)
    (copy / "f/Hana.txt").write_text("Hana has code 1.")
    shutil.copytree("f", "g"), Path("link").unlink(), Path("link").symlink_to("g")
    Path("g/Hana.txt").write_text("Hana has code 2."), Path("g/Abel.txt").rename("g/Moved.txt")
    assert [source_of(index).text for index in (copy / "index", "index")] == ["Hana has code 1.", "Hana has code 2."]
    assert source_of("index", "Abel").document == "link/Moved.txt"


def test_writers_lose_nothing_and_a_reader_sees_whole_files():
    model, ask = selecting(), ["ask", saved_selecting("model"), "--state", "index", "--add"]
    Reader(model, TOKENIZER, "First.").save("index")
    Path("index").chmod(0o664)
    late = Reader.load("index", model, TOKENIZER)
    with mock.patch("read_twice.cli.ask.open_model", return_value=(model, TOKENIZER)), ThreadPoolExecutor(3) as pool:
        statuses = [pool.submit(main, [*ask, str(path)]) for path in Path("f").iterdir()]
        while not all(status.done() for status in statuses):
            Reader.load("index", model, TOKENIZER)
    assert len(Reader.load("index", model, TOKENIZER).documents) == 4
    assert Path("index").stat().st_mode & 0o777 == 0o664
    with pytest.raises(ValueError, match="would lose that change"):
        late.save("index", overwrite=True)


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
    assert Reader.load("index", selecting(), TOKENIZER, refresh=False).documents == ["f/Abel.txt", "f/Hana.txt"]
    assert names("--add", "f", "--remove", "f/Abel.txt") == ["Hana", "Kofi", "Abel"]
    Path("f/Kofi.txt").unlink()
    assert names("--refresh") == ["Hana", "Kofi", "Abel"]
    assert names("--remove", "f/Kofi.txt") == names() == ["Hana", "Abel"]

    assert main([*ask, "--state", "index", "--question", "Who won the cup?"]) == 0
    assert "matches this question well.\nThe nearest passages are:\n  [f/" in capsys.readouterr().out
    assert main([*ask, "--state", "index", "--question", "Who won the cup?", "--no-decline"]) == 0
    assert "Nothing in the documents matches this question well. The answer" in capsys.readouterr().err
    Path("f/q.txt").write_text(f"Who won the cup?\n{question('Hana')}\n")
    assert main([*ask, "--state", "index", "--questions", "f/q.txt", "--refresh"]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["found"], first["output"], second["found"], second["sources"][0]["context"]) == (
        False,
        "",
        True,
        "Hana.txt",
    )
