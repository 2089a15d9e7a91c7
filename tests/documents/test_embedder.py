"""The embedding scorer, and its place in a saved index."""

import shutil

import pytest
from helpers import byte_tokenizer
from selection_helpers import (
    SYNONYM_FACT,
    SYNONYM_QUESTION,
    byte_teacher,
    document,
    fact,
    question,
    saved_embedder,
    selecting,
    tiny_embedder,
)

from read_twice import Reader
from read_twice.documents.memory import Request

TOKENIZER, TEXT = byte_tokenizer(chat=True), f"{document()}\n\n{SYNONYM_FACT}\n\n{document(1, [])}"


def kept(reader, asked=SYNONYM_QUESTION):
    return [source.text for source in reader.prepare(Request(asked)).sources]


@pytest.mark.parametrize("model", [selecting, byte_teacher])
def test_it_finds_a_synonym_and_words_still_count(model):
    assert SYNONYM_FACT not in kept(Reader(model(), TOKENIZER, TEXT, slots=256))
    reader = Reader(model(), TOKENIZER, TEXT, slots=256, embedder=tiny_embedder())
    assert kept(reader) == [SYNONYM_FACT]
    assert kept(reader, question("Hana")) == [fact("Hana")]


def test_its_own_prompts_are_used_and_saved(tmp_path):
    embedder = type(tiny_embedder())(saved_embedder(tmp_path / "embedder"), prompts={"query": "doctor "})
    reader = Reader(byte_teacher(), TOKENIZER, TEXT, slots=256, embedder=embedder)
    assert kept(reader, "Who?") == [SYNONYM_FACT]
    reader.save(tmp_path / "index")
    assert kept(Reader.load(tmp_path / "index", byte_teacher(), TOKENIZER, embedder=tmp_path / "embedder"), "Who?") == [
        SYNONYM_FACT
    ]


def test_a_file_opens_with_its_embedder_from_any_folder_and_refuses_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Reader(byte_teacher(), TOKENIZER, TEXT, slots=256, embedder=saved_embedder("embedder")).save(
        path := tmp_path / "index"
    )
    monkeypatch.chdir("/")
    for model in (byte_teacher(seed=1), selecting()):  # it holds nothing of the language model's
        reader = Reader.load(path, model, TOKENIZER)
        assert (reader.slots, kept(reader)) == (256, [SYNONYM_FACT])
    moved = shutil.move(tmp_path / "embedder", tmp_path / "moved")
    with pytest.raises(ValueError, match=r"could not be loaded .* --embedder"):
        Reader.load(path, byte_teacher(), TOKENIZER)
    assert kept(Reader.load(path, byte_teacher(), TOKENIZER, embedder=moved)) == [SYNONYM_FACT]
    with pytest.raises(ValueError, match="another embedder"):
        Reader.load(path, byte_teacher(), TOKENIZER, embedder=tiny_embedder(("ox", "cow")))


def test_an_embedder_joins_an_index_that_was_saved_without_one(tmp_path):
    Reader(selecting(), TOKENIZER, TEXT).save(tmp_path / "index")
    assert kept(Reader.load(tmp_path / "index", selecting(), TOKENIZER, embedder=tiny_embedder())) == [SYNONYM_FACT]


def test_a_failure_while_embedding_adds_nothing(monkeypatch):
    embedder = tiny_embedder()
    reader = Reader(selecting(), TOKENIZER, TEXT, embedder=embedder)
    size = reader.nbytes
    monkeypatch.setattr(embedder, "encode_document", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reader.read("More.")
    assert (reader.nbytes, kept(reader)) == (size, [SYNONYM_FACT])


@pytest.mark.slow
def test_minilm_finds_a_fact_that_shares_no_word_with_its_question(tmp_path):
    pytest.importorskip("sentence_transformers")
    try:
        reader = Reader(byte_teacher(), TOKENIZER, TEXT, slots=256, embedder="sentence-transformers/all-MiniLM-L6-v2")
    except ValueError as error:
        pytest.skip(str(error))
    reader.save(tmp_path / "index")
    assert kept(Reader.load(tmp_path / "index", byte_teacher(), TOKENIZER), "Who cares for ill babies?") == [
        SYNONYM_FACT
    ]


def test_the_default_embedder_is_loaded_only_when_it_is_needed(tmp_path, monkeypatch):
    model, tokenizer, folder = selecting(), byte_tokenizer(chat=True), tmp_path / "default"
    monkeypatch.setattr("read_twice.documents.embedder.DEFAULT_EMBEDDER", str(folder))
    reader = Reader(model, tokenizer, SYNONYM_FACT)
    assert reader.ask("Who treats infants?", max_new_tokens=1).found
    reader.save(tmp_path / "small")
    with pytest.raises(ValueError, match="--embedder none"):
        reader.read(document())
    assert reader.documents == ["1"]
    assert Reader(model, tokenizer, document(), embedder=None).ask("Which code has Hana?", max_new_tokens=1).found

    saved_embedder(folder)
    assert [answer.found for answer in reader.ask([SYNONYM_QUESTION, "Which embedder?"])] == [True, False]
    Reader.load(tmp_path / "small", model, tokenizer).read(document()).save(tmp_path / "large")
    answer = Reader.load(tmp_path / "large", model, tokenizer).ask(SYNONYM_QUESTION, max_new_tokens=1)
    assert [source.text for source in answer.sources] == [SYNONYM_FACT]
