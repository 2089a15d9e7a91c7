"""Asks a model BFCL's questions with pools of growing size."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.marked_names import MarkedNameLogitsProcessor
from read_twice.chat.tool_names import ToolNameLogitsProcessor
from read_twice.prompting.prompt import rows_of
from read_twice.reader.answers import continuations, require_room
from read_twice.studies.measures import identity
from read_twice.studies.runner import Row, Runner, digest, evenly_spaced
from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.studies.tools.checker import score
from read_twice.studies.tools.own_template import own_template
from read_twice.studies.tools.pools import Pools, Retrieval
from read_twice.studies.tools.prompts import TEMPLATE, Prompting
from read_twice.studies.tools.report import Results


def _judged_again(entries: Sequence[Entry], rows: Sequence[Row], path: Path) -> list[Row]:
    """Stored verdicts may be an earlier release's, and one report must not mix two rules."""
    judged = [row | score(entry, row["output"], row["pool"]) for entry, row in zip(entries, rows, strict=True)]
    if judged != rows:
        warnings.warn(
            f"{path} holds verdicts by an earlier rule. The report has today's; `read-twice tools score` on that file "
            "lists them.",
            stacklevel=2,
        )
    return judged


@dataclass(frozen=True)
class Evaluation:
    retrieval: Retrieval
    prompting: Prompting
    constrained: bool = False
    max_new_tokens: int = 256

    def run(
        self,
        folder: Path,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        splits: Mapping[str, Sequence[Entry]],
        sizes: Sequence[int],
        limit: int | None,
        batch_size: int,
        offset: int = 0,
    ) -> Results:
        """Asks `limit` evenly spaced questions of each split. A later run in the folder may add sizes or questions."""
        if self.prompting.style == TEMPLATE:
            own_template(tokenizer)  # refuses a tokenizer without one before the folder is tied to this style
        runner = Runner(folder, identity(model, tokenizer) | {"data": digest(splits)} | asdict(self))
        results = Results()
        for category, entries in splits.items():
            pools, results[category] = Pools(entries), {}
            asked = evenly_spaced([*entries[offset:], *entries[:offset]], limit)
            for size in sorted(set(sizes)):
                jobs = [(entry, pools.pool(entry, size, self.retrieval)) for entry in asked]
                jobs.sort(key=lambda job: len(f"{job[0].request}{job[1]}"))
                rows = runner.collect(
                    f"{category}, pools of {size}",
                    {job[0].id: job for job in jobs},
                    lambda batch: self._answer(model, tokenizer, batch),
                    batch_size,
                )
                results[category][size] = _judged_again([entry for entry, _ in jobs], rows, runner.path)
        return results

    def _answer(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch: list[tuple[Entry, list[Tool]]]
    ) -> list[Row]:
        inputs = self.prompting.encode(tokenizer, [pool for _, pool in batch], [entry.request for entry, _ in batch])
        width, cure = inputs["input_ids"].shape[1], "Use smaller pools, --style compact or fewer --max-new-tokens."
        require_room(model, width + self.max_new_tokens, cure, may_extrapolate=True)
        names = [[tool["name"] for tool in pool] for _, pool in batch]
        in_template = self.prompting.style == TEMPLATE
        constraint = MarkedNameLogitsProcessor if in_template else ToolNameLogitsProcessor
        processors = LogitsProcessorList([constraint(tokenizer, names, width)] if self.constrained else [])
        outputs = continuations(model, tokenizer, rows_of(inputs), self.max_new_tokens, logits_processor=processors)
        if in_template:  # without its opening, a thought that was cut short would pass for the answer
            outputs = [own_template(tokenizer).opened_thought + output for output in outputs]
        return [
            {"id": entry.id, "output": output, "pool": shown, "retrieved": all(tool in pool for tool in entry.needed)}
            | score(entry, output, shown)
            for (entry, pool), output, shown in zip(batch, outputs, names, strict=True)
        ]
