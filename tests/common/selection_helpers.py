"""Tiny converted models, embedders, and documents for them."""

import random

import pytest
import torch
from helpers import byte_tokenizer, tiny_teacher
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from read_twice.conversion.teacher import converted_model

SLOTS = 384  # of single bytes
NAMES = ["Abel", "Bianca", "Carlos", "Dalia", "Emil", "Farah", "Gustav", "Hana", "Idris", "Jolene", "Kofi", "Leila"]
SYNONYM_FACT, SYNONYM_QUESTION = "Our physician treats infants.", "Which doctor?"


def byte_teacher(kind="llama", **overrides):
    return tiny_teacher(kind, **{"vocab_size": 259, "eos_token_id": 257, "max_position_embeddings": 2048} | overrides)


def selecting(slots=SLOTS):
    """A converted `byte_teacher`."""
    with torch.random.fork_rng():
        return converted_model(byte_teacher(), slots)


def saved_selecting(folder, slots=SLOTS):
    selecting(slots=slots).save_pretrained(folder)
    byte_tokenizer(chat=True).save_pretrained(folder)
    return str(folder)


def fact(name):
    return f"{name} has code {100 + NAMES.index(name) * 7}."


def question(name):
    return f"Which code has {name}?"


def document(seed=0, names=NAMES):
    """A paragraph of nonsense before each fact, and one after the last."""
    rng = random.Random(seed)

    def nonsense():
        words = ["".join(rng.choices("bdfgklmnprst", k=4)) for _ in range(18)]
        return " ".join(" ".join(words[start : start + 6]).capitalize() + "." for start in (0, 6, 12))

    return "\n\n".join([*(part for name in names for part in (nonsense(), fact(name))), nonsense()])


def chat_ids(*texts, system=None):
    """The texts are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    messages = [{"role": "system", "content": system}] * bool(system) + messages
    return byte_tokenizer(True).apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids


def text_of(ids):
    return byte_tokenizer().decode(ids[0])


def tiny_embedder(synonyms=("physician", "doctor"), **options):
    """A sentence-transformers model to which two words mean the same, and all others something else."""
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    words = Tokenizer(models.WordLevel({"?": 0, synonyms[0]: 1, synonyms[1]: 2, "embedder": 3}, unk_token="?"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    vectors = torch.tensor([[0.01, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, len(synonyms[0]) / 9]])
    return library.SentenceTransformer(modules=[StaticEmbedding(words, vectors)], device="cpu", **options)


def saved_embedder(folder, **options):
    tiny_embedder(**options).save(str(folder), create_model_card=False)
    return str(folder)
