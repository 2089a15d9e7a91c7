"""Asks a model BFCL's questions with pools of growing size, and reports the results."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import LogitsProcessorList

from read_twice.configuration.base import require
from read_twice.core.files import staged, write_text
from read_twice.core.fingerprint import fingerprint
from read_twice.prompting.tool_names import ToolNameLogitsProcessor
from read_twice.studies.measures import continuations
from read_twice.studies.optional import needs
from read_twice.studies.runner import Row, Runner, digest
from read_twice.studies.statistics import Estimate, proportion, table
from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.studies.tools.checker import score
from read_twice.studies.tools.pools import Pools, Retrieval
from read_twice.studies.tools.prompts import Prompting

RATES = {
    "correct": "Accuracy",
    "names_correct": "Right name",
    "hallucinated": "Hallucination",
    "malformed": "Malformed",
}
RETRIEVAL_RATES = ("Retriever recall", "Accuracy when retrieved")

Results = dict[str, dict[int, list[Row]]]  # by the label of a curve, then by pool size


@dataclass(frozen=True)
class Evaluation:
    retrieval: Retrieval
    prompting: Prompting
    constrained: bool = False
    max_new_tokens: int = 256

    def run(
        self,
        folder: Path,
        model: Any,
        tokenizer: Any,
        splits: Mapping[str, Sequence[Entry]],
        sizes: Sequence[int],
        limit: int | None,
        batch_size: int,
    ) -> Results:
        """Asks `limit` evenly spaced questions of each split. A later run in the folder may add sizes or questions."""
        identity = {"model": fingerprint(model), "dtype": str(model.dtype), "data": digest(splits)}
        identity["tokenizer"] = digest([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template])
        runner, results = Runner(folder, identity | asdict(self)), Results()
        for category, entries in splits.items():
            pools, count, results[category] = Pools(entries), min(limit or len(entries), len(entries)), {}
            asked = [entries[index * len(entries) // count] for index in range(count)]
            for size in sorted(set(sizes)):
                jobs = [(entry, pools.pool(entry, size, self.retrieval)) for entry in asked]
                jobs.sort(key=lambda job: len(f"{job[0].request}{job[1]}"))
                results[category][size] = runner.collect(
                    f"{category}, pools of {size}",
                    {job[0].id: job for job in jobs},
                    lambda batch: self._answer(model, tokenizer, batch),
                    batch_size,
                )
        return results

    def _answer(self, model: Any, tokenizer: Any, batch: list[tuple[Entry, list[Tool]]]) -> list[Row]:
        inputs = self.prompting.encode(tokenizer, [pool for _, pool in batch], [entry.request for entry, _ in batch])
        width, limit = inputs["input_ids"].shape[1], getattr(model.config, "max_position_embeddings", None)
        require(  # rotary positions go on past the trained length, which is part of what is studied
            limit is None or hasattr(model.config, "rope_parameters") or width + self.max_new_tokens <= limit,
            f"A prompt has {width} tokens and its answer up to {self.max_new_tokens}, but the model reads at most "
            f"{limit}. Use smaller pools, --style compact or fewer --max-new-tokens.",
        )
        names = [[tool["name"] for tool in pool] for _, pool in batch]
        processors = LogitsProcessorList([ToolNameLogitsProcessor(tokenizer, names, width)] if self.constrained else [])
        outputs = continuations(model, tokenizer, inputs, self.max_new_tokens, logits_processor=processors)
        return [
            {"id": entry.id, "output": output, "pool": shown, "retrieved": all(tool in pool for tool in entry.needed)}
            | score(entry, output, shown)
            for (entry, pool), output, shown in zip(batch, outputs, names, strict=True)
        ]


def _rates(rows: list[Row]) -> dict[str, Estimate | None]:
    rates: dict[str, Estimate | None] = {title: proportion([row[key] for row in rows]) for key, title in RATES.items()}
    retrieved = [row["correct"] for row in rows if row["retrieved"]]
    recall, given = proportion([row["retrieved"] for row in rows]), proportion(retrieved) if retrieved else None
    return rates | dict(zip(RETRIEVAL_RATES, (recall, given), strict=True))


def write_report(folder: Path, results: Results, is_imperfect: bool) -> str:
    """Writes report.md, which it returns, and report.png: each rate against the pool size, with 95% intervals."""
    titles = [*RATES.values(), *RETRIEVAL_RATES * is_imperfect]
    curves = {label: {size: _rates(rows) for size, rows in cells.items()} for label, cells in results.items()}
    lines = [
        (label, size, len(results[label][size]), *(rate.percent() if (rate := rates[t]) else "" for t in titles))
        for label, curve in curves.items()
        for size, rates in curve.items()
    ]
    report = table(["", "Tools", "Questions", *(f"{title}, %" for title in titles)], lines)
    figure = needs("matplotlib.figure").Figure(figsize=(2 * len(titles), 6), layout="constrained")
    for axes, title in zip(figure.subplots(2, len(titles) // 2).flat, titles, strict=True):
        for label, curve in curves.items():
            if points := {size: rate for size, rates in curve.items() if (rate := rates[title])}:
                values, lows, highs = ([100 * part for part in parts] for parts in zip(*points.values(), strict=True))
                (line,) = axes.plot(list(points), values, "o-", label=label)
                axes.fill_between(list(points), lows, highs, color=line.get_color(), alpha=0.15)
        axes.set(xlabel="tools in the pool", ylabel="%", title=title, ylim=(0, None))
    figure.axes[0].legend()
    with staged(folder / "report.png") as draft:
        figure.savefig(draft, dpi=90)
    write_text(folder / "report.md", report)
    return report
