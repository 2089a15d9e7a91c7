"""Selection among tools. Each is one unit, and is chosen for a request or for one of its parts."""

import json
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.corpus import Chunk, Corpus, Encoder, SplitText
from read_twice.documents.embedder import Embedder
from read_twice.documents.scorers import BM25, relative
from read_twice.documents.units import Unit, Vocabulary
from read_twice.documents.words import FUNCTION_WORDS, words_of
from read_twice.text.encoding import TextGuard
from read_twice.text.tool_definitions import Tool
from read_twice.tools.prompts import PRIMED, describe

MAX_TOOLS = 10_000
KEPT_CATALOGUES = 8
KEPT_KEYS = 2 * MAX_TOOLS
LONGEST_TOOL = 256  # tokens that are scored
LONGEST_TEXT = 16 * LONGEST_TOOL  # characters of a tool that are kept for that
LONGEST_QUERY = 192  # tokens, from the end of a request
RIVAL = 0.95  # of the way from the mean score to the best
SERVED = 0.8  # where a tool that is already chosen scores this much for a part, the part needs no other
# A fit is 0 at an embedder's similarity of unrelated texts, and 1 at that of a request and its tool. In those units:
FITS = 0.7
PART_FITS = 0.8
BM25_WEIGHT = 0.05
SHARED_WORD = 0.1  # what it adds to the fit that a tool has any word of substance in common with the request
CLOSE = 0.6  # a tool that is this near the best gets the language model's opinion too
NAT_IN_RANK = 0.2  # what a nat of that opinion counts for between tools
NAT_IN_FIT = 0.1  # and against small talk
WORD_FITS = 0.75  # without an embedder, for each word of substance that a tool shares with the request
PART_END = re.compile(r"(?<=[.!?;])\s+|\n+|,?\s+(?:and then|and also|after that|as well as|then|and)\s+")
SHORTEST_PART = 3  # words
MOST_PARTS = 12
MOST_JUDGED = 3  # tools
JUDGED_TOOL = 96  # tokens
JUDGED_REQUEST = 48
JUDGING = "Each function is followed by a user's request that calls for it.\n\nFunction "
SMALL_TALK = {"name": "chat", "description": "Replies to a greeting, small talk or a general question."}

Judge = Callable[[Sequence[Tool], str], Tensor]  # as `likelihoods`, for one model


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


@torch.no_grad()
def likelihoods(model: PreTrainedModel, guard: TextGuard, tools: Sequence[Tool], request: str) -> Tensor:
    """[tools], the logarithm of how likely a language model finds the request after each tool.

    A model that cannot say which tool to call still knows that "Pay Jin $30" follows one that sends money.
    """
    asked = guard.plain(f" {request.strip()}")[:JUDGED_REQUEST]
    found = []
    for tool in tools:
        shown = guard.plain(JUDGING + describe(tool, PRIMED)[:LONGEST_TEXT])[:JUDGED_TOOL]
        ids = torch.tensor([guard.start_tokens + shown + guard.plain("\n\nRequest:") + asked], device=model.device)
        logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(asked)).logits[0, -len(asked) :]
        found.append(-F.cross_entropy(logits.float(), ids[0, -len(asked) :], reduction="sum"))
    return torch.stack(found).cpu()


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

    def choose(self, tools: Sequence[Tool], request: str, judge: Judge | None = None) -> Choice:
        """A `judge` settles what an embedder leaves open: which of a few tools is meant, and whether any is."""
        texts = [text_of_tool(tool) for tool in tools]
        order = sorted(range(len(tools)), key=lambda index: (texts[index], tools[index]["name"]))
        corpus = self._corpus(tuple(texts[index] for index in order))
        parts = [part for part in PART_END.split(request) if len(part.split()) >= SHORTEST_PART][:MOST_PARTS]
        queries = [self.guard.plain(text or "?")[-LONGEST_QUERY:] for text in (request, *parts * (len(parts) > 1))]
        scores, fits = self._scores(queries, corpus)
        if judge is not None and self.embedder is not None and request.strip():
            _ask_if_unsure(judge, [tools[index] for index in order], request, scores[0, : len(tools)], fits[0])
        strengths = _strengths(scores, len(tools))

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
        """The scores, [queries, units], and how well each tool fits, [queries, tools]."""
        count = len(corpus.units) - len(self.invented)
        lexical = BM25().score(queries, corpus)
        shared = torch.stack([self._shared_words(query, corpus) for query in queries])
        if self.embedder is None:
            return lexical, WORD_FITS * shared[:, :count]
        unrelated, matching = self._similarities
        similarities = (self.embedder.score(queries, corpus) - unrelated) / (matching - unrelated)
        return similarities + BM25_WEIGHT * lexical, (similarities + SHARED_WORD * (shared > 0))[:, :count]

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


def _ask_if_unsure(judge: Judge, tools: Sequence[Tool], request: str, scores: Tensor, fits: Tensor) -> None:
    """Adds the judge's opinion of the best few tools to their `scores` and `fits`, which are [tools]."""
    best = scores.topk(min(MOST_JUDGED, len(tools)))
    close = best.indices[best.values >= best.values[0] - CLOSE]
    is_doubtful = bool(fits.max() < FITS)
    if len(close) == 1 and not is_doubtful:
        return
    judged = [tools[index] for index in close.tolist()]
    opinions = judge([*judged, SMALL_TALK] if is_doubtful else judged, request)
    own = opinions[: len(close)]
    scores[close] += NAT_IN_RANK * (own - own.min())
    if is_doubtful:
        fits[close] += NAT_IN_FIT * (own - opinions[-1]).clamp(min=0)


def _strengths(scores: Tensor, count: int) -> Tensor:
    """[queries, count], how far each of the first units is on the way from the mean score to the best of those."""
    mean = scores.mean(1, keepdim=True)
    best = scores[:, :count].amax(1, keepdim=True)
    stands_out = (best > mean).expand(-1, count)
    return torch.where(stands_out, (scores[:, :count] - mean) / (best - mean), relative(scores[:, :count]))
