"""Chooses the tools that a model is shown with a request."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.support.dependencies import needs

ORDERS = ("best_first", "best_last", "shuffled")


@dataclass(frozen=True)
class Retrieval:
    """Without `beta`, the best tools by BM25, with a needed tool put in place of the worst if it was missed.

    With it, tools are drawn without replacement with weight exp(beta * score / best score), and nothing is put in: 0
    draws at random, and large values give BM25's order.
    """

    order: str = "best_first"
    beta: float | None = None
    seed: int = 0


def words(text: str) -> list[str]:
    """Splits snake_case and camelCase too."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _key(tool: Tool) -> str:
    return json.dumps(tool, sort_keys=True)


class Pools:
    """BM25 over the names, descriptions and parameter names of all the tools of a split, and of any `others`."""

    def __init__(self, entries: Sequence[Entry], others: Sequence[Tool] = ()) -> None:
        distinct = {_key(tool): tool for tool in (*(tool for entry in entries for tool in entry.tools), *others)}
        self.tools = list(distinct.values())
        self.places = {key: place for place, key in enumerate(distinct)}
        texts = [[t["name"], t.get("description", ""), *t["parameters"]["properties"]] for t in self.tools]
        self.index = needs("bm25s").BM25()
        self.index.index([words(" ".join(text)) for text in texts], show_progress=False)

    def pool(self, entry: Entry, size: int, retrieval: Retrieval) -> list[Tool]:
        """No two tools share a name, and a name of the entry's own keeps the entry's definition."""
        rng = random.Random(f"{retrieval.seed} {entry.id}")
        known = [word for word in words(entry.request) if word in self.index.vocab_dict]
        scores = self.index.get_scores(known).astype(float) if known else np.zeros(len(self.tools))
        if retrieval.beta is not None:
            noise = np.random.default_rng(rng.getrandbits(64)).gumbel(size=len(scores))
            scores = retrieval.beta * scores / (scores.max() or 1) + noise
        own = {tool["name"]: self.places[_key(tool)] for tool in entry.tools}
        kept = {tool["name"]: own[tool["name"]] for tool in entry.needed} if retrieval.beta is None else {}
        for place in np.argsort(-scores, kind="stable"):
            if len(kept) >= size:
                break
            if own.get(name := self.tools[place]["name"], place) == place:
                kept.setdefault(name, place)
        pool = [self.tools[place] for place in sorted(kept.values(), key=lambda place: (-scores[place], place))]
        if retrieval.order == "shuffled":
            rng.shuffle(pool)
        return pool[::-1] if retrieval.order == "best_last" else pool
