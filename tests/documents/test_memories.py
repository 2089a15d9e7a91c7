"""One contract for every memory that a `Reader` can save."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import byte_tokenizer, text_model
from hybrid_models import text_hybrid
from selection_helpers import NAMES, byte_teacher, document, fact, question, selecting

from read_twice import Reader
from read_twice.documents.memory import Request
from read_twice.support.tensor_files import read_metadata, read_tensors, write_tensors

pytestmark = pytest.mark.filterwarnings("ignore:This text is longer")
TOKENIZER, SHORT = byte_tokenizer(chat=True), {"max_new_tokens": 4}
TEXTS, ASKED = [document()[:500], document()[500:900]], [question("Abel"), "Hm?"]
KINDS = {
    "converted": (lambda: selecting(), {}),
    "words": (byte_teacher, {"slots": 256}),
    "jrt": (lambda: text_model("jrt"), {}),
    "ssm": (lambda: text_model("ssm"), {}),
    "hybrid": (lambda: text_hybrid("granitemoehybrid"), {}),
}


@pytest.fixture(params=KINDS)
def reader(request):
    build, options = KINDS[request.param]
    return Reader(build(), TOKENIZER, TEXTS[0], system="Be brief.", **options)


@pytest.fixture
def path(reader, tmp_path):
    reader.save(tmp_path / "reader")
    return tmp_path / "reader"


def test_a_saved_reader_answers_alike_and_reads_on(reader, path, tmp_path):
    with pytest.raises(FileExistsError):
        reader.save(path)
    reader.model.save_pretrained(tmp_path / "model")
    loaded = Reader.load(path, type(reader.model).from_pretrained(tmp_path / "model"), TOKENIZER)
    assert (loaded.tokens, loaded.nbytes, loaded.slots) == (reader.tokens, reader.nbytes, reader.slots)
    assert loaded.ask(ASKED, **SHORT) == reader.ask(ASKED, **SHORT)
    assert loaded.read(TEXTS[1]).ask(ASKED, **SHORT) == reader.read(TEXTS[1]).ask(ASKED, **SHORT)
    loaded.save(path, overwrite=True)
    assert Reader.load(path, reader.model, TOKENIZER, TEXTS).ask(ASKED, repeats=2, **SHORT) == reader.ask(
        ASKED, repeats=2, **SHORT
    )


def test_another_document_of_the_same_length_and_another_tokenizer_are_refused(reader, path):
    with pytest.raises(ValueError, match="another document"):
        Reader.load(path, reader.model, TOKENIZER, TEXTS[0].replace("100", "101"))
    other = byte_tokenizer(chat=True)
    other.add_tokens(["owl"])
    with pytest.raises(ValueError, match="another tokenizer"):
        Reader.load(path, reader.model, other)


def test_a_changed_model_is_refused_unless_nothing_of_its_was_kept(reader, path):
    with torch.no_grad():
        reader.model.model.norm.weight += 1
    for use in (lambda: Reader.load(path, reader.model, TOKENIZER), lambda: reader.ask("Hm?", **SHORT)):
        if reader.slots:
            assert use()
        else:
            with pytest.raises(ValueError, match="another model"):
                use()


def test_damage_and_a_newer_header_are_named(reader, path):
    metadata = read_metadata(path)
    tensors = read_tensors(path, metadata)
    for header, message in (('{"version": 4, "new": 1}', "Upgrade"), ("[", "damaged")):
        write_tensors(path, tensors, metadata | {"reader": header}, overwrite=True)
        with pytest.raises(ValueError, match=message):
            Reader.load(path, reader.model, TOKENIZER)
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    with pytest.raises(ValueError, match="checksum"):
        Reader.load(path, reader.model, TOKENIZER)


def test_only_an_index_takes_other_settings(reader, path):
    if reader.slots:
        loaded = Reader.load(path, reader.model, TOKENIZER, system="Be kind.", slots=250)
        assert TOKENIZER.decode(loaded.prepare(Request("Hm?")).ids).startswith("<|start|>system\nBe kind.")
        assert loaded.slots == 250
    else:
        for setting, message in (({"system": "Be kind."}, "has read its own"), ({"slots": 256}, "no index")):
            with pytest.raises(ValueError, match=message):
                Reader.load(path, reader.model, TOKENIZER, **setting)


def test_threads_that_read_and_ask_lose_nothing(reader):
    alone, texts = copy.deepcopy(reader), list(map(fact, NAMES))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda text: reader.read(text).ask(["Hm?", "Why?"], max_new_tokens=1), texts))
    assert reader.tokens == alone.read(texts).tokens
    assert sorted(reader._header.documents) == sorted(alone._header.documents)


def test_a_readers_state_is_still_a_file_of_the_caches_class(tmp_path):
    model = text_model("ssm")
    (reader := Reader(model, TOKENIZER, "Text.")).save(tmp_path / "state")
    cache = model.cache_class.load(tmp_path / "state")
    model(torch.tensor([[5]]), cache=cache)
    assert cache.get_seq_length() == reader.tokens + 1
