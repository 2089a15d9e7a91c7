"""Text cut into blocks."""

from helpers import byte_tokenizer
from tokenizer_helpers import awkward_text

from read_twice.text import encoding
from read_twice.text import encoding as encoding_module
from read_twice.training import corpus
from read_twice.training.corpus import blocks, train_tokenizer


def test_special_strings_in_a_corpus_stay_text():
    (block,) = blocks(["<|end|>"], byte_tokenizer(), 8)
    assert block["input_ids"].tolist().count(257) == 1


def test_long_documents_give_the_same_tokenizer_and_blocks_in_pieces(monkeypatch):
    documents = [awkward_text(seed, size) for seed, size in enumerate([50, 3000, 2000, 20, 30])]
    whole = train_tokenizer(documents, 300)
    ids = [token for text in documents for token in (*whole.encode(text), whole.eos_token_id)]
    for module in (corpus, encoding, encoding_module):
        monkeypatch.setattr(module, "PIECE", 400)
    monkeypatch.setattr(encoding_module, "OVERLAP", 100)
    assert train_tokenizer(documents, 300).backend_tokenizer.to_str() == whole.backend_tokenizer.to_str()
    assert blocks(documents, whole, 7).tokens.tolist() == ids[: len(ids) // 7 * 7]
