"""Selection among tools. Each is one unit, and is chosen for a request or for one of its parts."""

import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from read_twice.documents.corpus import Chunk, Corpus, Encoder, SplitText
from read_twice.documents.embedder import Embedder
from read_twice.documents.scorers import BM25, relative, standardised
from read_twice.documents.units import Unit, Vocabulary
from read_twice.documents.words import FUNCTION_WORDS, words_of
from read_twice.text.encoding import TextGuard
from read_twice.text.tool_definitions import Tool

MAX_TOOLS = 10_000
KEPT_CATALOGUES = 8
KEPT_KEYS = 2 * MAX_TOOLS
LONGEST_TOOL = 256  # tokens that are scored
LONGEST_TEXT = 16 * LONGEST_TOOL  # characters of a tool that are kept for that
LONGEST_QUERY = 192  # tokens, from the end of a request
RIVAL = 0.95  # of the way from the mean score to the best
SERVED = 0.8  # where a tool that is already chosen scores this much for a part, the part needs no other
FITS, PART_FITS = 0.7, 0.8  # of the way from an embedder's similarity of unrelated texts to that of matching ones
WORD_FITS = 0.75  # without an embedder, for each word of substance that a tool shares with the request
PART_END = re.compile(r"(?<=[.!?;])\s+|\n+|,?\s+(?:and then|and also|after that|as well as|then|and)\s+")
SHORTEST_PART, MOST_PARTS = 3, 12  # words; parts


def spaced(name: str) -> str:
    """The words of a name in snake_case, camelCase or with dots."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def text_of_tool(tool: Tool) -> str:
    """What is scored: its name, its description, and its parameters with theirs."""
    parameters: Any = (tool.get("parameters") or {}).get("properties") or {}
    about = [
        f"{spaced(name)}: {item.get('description', '')}" for name, item in parameters.items() if isinstance(item, dict)
    ]
    return " ".join(" ".join([f"{spaced(tool['name'])}: {tool.get('description', '')}", *about]).split())[:LONGEST_TEXT]


class Choice(NamedTuple):
    """What a request picks from a list of tools.

    Attributes:
        groups: for each part of the request that needs a tool of its own, the best and its close rivals.
        fits: whether the best of all fits the request at all.
        ranking: all the tools, best first.
    """

    groups: list[list[Tool]]
    fits: bool
    ranking: list[Tool]


class Catalogues:
    """Chooses from any list of tools. It keeps the latest lists' indexes, and each tool's keys.

    Every list is indexed beside a few invented tools. They give a short list a background against which rare words and
    high scores stand out, and show how similar the embedder finds a request and the tool that it needs.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, embedder: Embedder | None) -> None:
        self.guard = TextGuard(tokenizer)
        self.vocabulary = vocabulary
        self.embedder = embedder
        self.invented: dict[str, str] = json.loads(Path(__file__).with_name("invented_tools.json").read_text("utf-8"))
        self._corpora: OrderedDict[tuple[str, ...], Corpus] = OrderedDict()
        self._keys: dict[tuple[int, ...], Tensor] = {}

    def choose(self, tools: Sequence[Tool], request: str) -> Choice:
        texts = [text_of_tool(tool) for tool in tools]
        order = sorted(range(len(tools)), key=lambda index: (texts[index], tools[index]["name"]))
        corpus = self._corpus(tuple(texts[index] for index in order))
        parts = [part for part in PART_END.split(request) if len(part.split()) >= SHORTEST_PART][:MOST_PARTS]
        queries = [self.guard.plain(text or "?")[-LONGEST_QUERY:] for text in (request, *parts * (len(parts) > 1))]
        strengths, fits = self._scores(queries, corpus)

        def with_rivals(row: Tensor) -> list[int]:
            ranked = row.argsort(descending=True, stable=True)
            return ranked[: max(1, int((row >= RIVAL).sum()))].tolist()

        whole = with_rivals(strengths[0])
        best_part = int(strengths[1:, whole[0]].argmax()) if len(queries) > 1 else 0
        groups = [(best_part, whole)]  # each with the part that it serves
        for part, (row, fit) in enumerate(zip(strengths[1:], fits[1:], strict=True)):
            best = int(row.argmax())
            is_served = any(row[group[0]] >= SERVED for _, group in groups)
            if not is_served and (fit[best] >= PART_FITS or best in whole):
                whole[:] = [index for index in whole if index != best]
                groups.append((part, with_rivals(row)))
        in_order = (group for _, group in sorted(groups, key=lambda pair: pair[0]))
        return Choice(
            groups=[[tools[order[index]] for index in group] for group in in_order],
            fits=bool(fits[0].max() >= FITS),
            ranking=[tools[order[index]] for index in strengths[0].argsort(descending=True, stable=True).tolist()],
        )

    def _scores(self, queries: list[list[int]], corpus: Corpus) -> tuple[Tensor, Tensor]:
        """Each [queries, tools]: relative scores, and how well each tool fits, from about 0 for not at all to 1."""
        count = len(corpus.units) - len(self.invented)
        lexical = BM25().score(queries, corpus)
        if self.embedder is None:
            scores = lexical
            fits = WORD_FITS * torch.stack([self._shared_words(query, corpus) for query in queries])
        else:
            similarities = self.embedder.score(queries, corpus)
            unrelated, matching = self._similarities
            scores = standardised(lexical) + standardised(similarities)
            fits = (similarities - unrelated) / (matching - unrelated)
        mean = scores.mean(1, keepdim=True)
        best = scores[:, :count].amax(1, keepdim=True)
        stands_out = (best > mean).expand(-1, count)
        strengths = torch.where(stands_out, (scores[:, :count] - mean) / (best - mean), relative(scores[:, :count]))
        return strengths, fits[:, :count]

    def _shared_words(self, query: list[int], corpus: Corpus) -> Tensor:
        """[units], how many of the query's words of substance each has."""
        words = set(words_of(self.vocabulary.describe(query))) - FUNCTION_WORDS
        return corpus.words.occurrences(sorted(words))[0].count_nonzero(1).float()

    @cached_property
    def _similarities(self) -> tuple[float, float]:
        """The embedder's mean for invented requests: beside the tools of the others, and beside their own."""
        assert self.embedder is not None
        found = self.embedder.score([self.guard.plain(text) for text in self.invented.values()], self._corpus(()))
        matching = found.diagonal()
        unrelated = (found.sum() - matching.sum()) / (found.numel() - len(matching))
        return float(unrelated), max(float(matching.mean()), float(unrelated) + 1e-6)

    def _corpus(self, texts: tuple[str, ...]) -> Corpus:
        if texts not in self._corpora:
            corpus = Corpus(self.vocabulary, self._encode)
            rows = map(self.guard.plain, (*texts, *self.invented))
            cut = [ids[:LONGEST_TOOL] for ids in rows]
            split = [SplitText(ids, self.vocabulary.describe(ids), [Unit(0, len(ids))]) for ids in cut]
            corpus.add(split)
            if self.embedder is not None:
                corpus.store_keys(self.embedder)
            self._corpora[texts] = corpus
            if len(self._corpora) > KEPT_CATALOGUES:
                self._corpora.popitem(last=False)
        self._corpora.move_to_end(texts)
        return self._corpora[texts]

    def _encode(self, encoder: Encoder, chunks: Sequence[Chunk]) -> Iterator[Tensor]:
        """Each tool alone, so that not even the rounding of its keys depends on the lists that came before."""
        if len(self._keys) > KEPT_KEYS:
            self._keys.clear()
        for chunk in chunks:
            if (name := chunk.units[0]) not in self._keys:
                (self._keys[name],) = encoder.encode([chunk])
            yield self._keys[name]
