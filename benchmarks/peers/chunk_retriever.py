"""What a user would build in place of `Reader`: fixed chunks, ranked by bm25s and any embedder, for the same model."""

import argparse
from collections.abc import Sequence

import bm25s
import numpy as np
import Stemmer
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import Reader
from read_twice.documents.embedder import DEFAULT_EMBEDDER
from read_twice.documents.memory import Request
from read_twice.documents.select import Budget

CHUNK, OVERLAP = 112, 16  # tokens, so that three fit 512 slots
RANK_OFFSET = 60  # of reciprocal rank fusion


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--slots", type=int)
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER, type=lambda name: None if name == "none" else name)


def open_reader(args: argparse.Namespace) -> Reader:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    return Reader(model, AutoTokenizer.from_pretrained(args.model), slots=args.slots, embedder=args.embedder)


class ChunkRetriever:
    """It fills the room that `reader` would have. In a language without spaces, words are pairs of characters."""

    def __init__(
        self, reader: Reader, texts: Sequence[str], embedder: str | None, language: str = "english", size: int = CHUNK
    ) -> None:
        self.reader, self.language, self.chunks, self.owners = reader, language, [], []
        for number, text in enumerate(texts):
            ids = reader.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            for start in range(0, max(1, len(ids) - OVERLAP), size - OVERLAP):
                self.chunks.append(reader.tokenizer.decode(ids[start : start + size]))
                self.owners.append(number)
        self.index, self.embedder = bm25s.BM25(), None
        self.index.index(self._words(self.chunks), show_progress=False)
        if embedder is not None:
            from sentence_transformers import SentenceTransformer

            self.embedder = SentenceTransformer(embedder)
            self.vectors = self.embedder.encode_document(self.chunks, normalize_embeddings=True)

    def _words(self, texts: Sequence[str]) -> list[list[str]]:
        if self.language == "chinese":
            return [[text[place : place + 2] for place in range(len(text) - 1)] for text in texts]
        options = {"stopwords": self.language, "stemmer": Stemmer.Stemmer(self.language)}
        return bm25s.tokenize(list(texts), **options, return_ids=False, show_progress=False)

    def choose(self, request: Request) -> list[int]:
        """A follow-up is searched for together with the question before it."""
        query = " ".join([*(exchange.question for exchange in request.history[-1:]), request.question])
        scores = [self.index.get_scores(self._words([query])[0] or [""])]
        if self.embedder is not None:
            scores.append(self.vectors @ self.embedder.encode_query(query, normalize_embeddings=True))
        fused = sum(1 / (RANK_OFFSET + np.argsort(np.argsort(-own, kind="stable"))) for own in scores)
        chosen: list[int] = []
        for index in np.argsort(-fused, kind="stable").tolist():
            if chosen and len(self._prompt([*chosen, index], request)) > Budget(self.reader.slots).prompt:
                break
            chosen.append(index)
        return chosen

    def prompt(self, request: Request) -> list[int]:
        return self._prompt(self.choose(request), request)

    def _prompt(self, chosen: list[int], request: Request) -> list[int]:
        message = "\n\n".join([*(self.chunks[index].strip() for index in sorted(chosen)), request.question])
        return self.reader.framer.whole(message, request.history).tolist()
