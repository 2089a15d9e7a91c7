"""Chooses the tools that a model is shown with a request."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from read_twice.studies.optional import needs
from read_twice.studies.tools.bfcl import Entry, Tool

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


def _words(text: str) -> list[str]:
    """Splits snake_case and camelCase too."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


class Pools:
    """BM25 over the names, descriptions and parameter names of all the tools of a split."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.tools = list(
            {json.dumps(tool, sort_keys=True): tool for entry in entries for tool in entry.tools}.values()
        )
        texts = [[t["name"], t.get("description", ""), *t["parameters"]["properties"]] for t in self.tools]
        self.index = needs("bm25s").BM25()
        self.index.index([_words(" ".join(text)) for text in texts], show_progress=False)

    def pool(self, entry: Entry, size: int, retrieval: Retrieval) -> list[Tool]:
        """No two tools share a name, and a name of the entry's own keeps the entry's definition."""
        rng = random.Random(f"{retrieval.seed} {entry.id}")
        scores = self.index.get_scores(_words(entry.request) or [""]).astype(float)
        if retrieval.beta is not None:
            noise = np.random.default_rng(rng.getrandbits(64)).gumbel(size=len(scores))
            scores = retrieval.beta * scores / (scores.max() or 1) + noise
        own, ranked = {tool["name"]: tool for tool in entry.tools}, dict[str, Tool]()
        for tool in (self.tools[index] for index in np.argsort(-scores, kind="stable")):
            if own.get(tool["name"], tool) == tool:
                ranked.setdefault(tool["name"], tool)
        needed = [tool["name"] for tool in entry.needed] if retrieval.beta is None else []
        kept = {*needed, *[name for name in ranked if name not in needed][: max(0, size - len(needed))]}
        pool = [tool for name, tool in ranked.items() if name in kept]
        if retrieval.order == "shuffled":
            rng.shuffle(pool)
        return pool[::-1] if retrieval.order == "best_last" else pool
