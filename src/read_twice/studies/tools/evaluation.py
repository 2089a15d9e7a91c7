"""Asks a model BFCL's questions with pools of growing size."""

import json
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import continuations, require_room
from read_twice.documents.index import selector_for
from read_twice.runtime.plan import copies_of_prompt
from read_twice.studies.measures import identity
from read_twice.studies.runner import Row, Runner, digest, evenly_spaced
from read_twice.studies.tools.bfcl import Entry, Tool, contents
from read_twice.studies.tools.checker import score
from read_twice.studies.tools.pools import Pools, Retrieval
from read_twice.studies.tools.report import OWN_TOOLS, Results
from read_twice.support.checks import require
from read_twice.tools.call_format import PYTHON_LIST
from read_twice.tools.caller import AUTO, InvalidReply, ToolCaller, ToolPrompt, ToolRequest
from read_twice.tools.fitting import NoRoom
from read_twice.tools.grammar import ANY_TEXT, SPACE, Grammar, GrammarLogitsProcessor, lexicon_of
from read_twice.tools.prompts import Prompting, ToolPrompter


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
class Serving:
    """The parts of `Toolbox` and the server that an evaluation uses. The paper's setting has none of them.

    Attributes:
        grammar: whether calls are held to their schemas.
        tool_choice: "auto" or "required".
        select: whether the request picks from its pool, with `slots` and `embedder` as in `Toolbox`.
    """

    grammar: bool = False
    tool_choice: str = AUTO
    select: bool = False
    slots: int | None = None
    embedder: str | None = None


@dataclass(frozen=True)
class Evaluation:
    retrieval: Retrieval
    prompting: Prompting
    constrained: bool = False
    max_new_tokens: int = 256
    serving: Serving | None = None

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
        asker = Asker(self, model, tokenizer)  # refuses what cannot run, before the folder is tied to these settings
        data = digest({category: contents(entries) for category, entries in splits.items()})
        settings = {name: value for name, value in asdict(self).items() if value is not None}
        runner = Runner(folder, identity(model, tokenizer) | {"data": data} | settings)
        results = Results()
        for category, entries in splits.items():
            pools = Pools(entries)
            results[category] = {}
            asked = evenly_spaced([*entries[offset:], *entries[:offset]], limit)
            for size in sorted(set(sizes)):
                jobs = [(e, e.tools if size == OWN_TOOLS else pools.pool(e, size, self.retrieval)) for e in asked]
                jobs.sort(key=lambda job: len(f"{job[0].request}{job[1]}"))
                title = f"{category}, " + ("own tools" if size == OWN_TOOLS else f"pools of {size}")
                rows = runner.collect(title, {job[0].id: job for job in jobs}, asker.ask, batch_size)
                results[category][size] = _judged_again([entry for entry, _ in jobs], rows, runner.path)
        return results


class Asker:
    """Puts an evaluation's questions to one model."""

    def __init__(self, evaluation: Evaluation, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.evaluation = evaluation
        self.model = model
        self.tokenizer = tokenizer
        self.serving = evaluation.serving or Serving()
        self.prompter = ToolPrompter(tokenizer, evaluation.prompting)
        selector = None
        if self.serving.select:
            selector = selector_for(model, tokenizer, self.serving.slots, self.serving.embedder)
            require(selector, "--select needs --slots for a model that has none of its own.")
        self.caller = ToolCaller(model, tokenizer, selector)
        self._answers: dict[Hashable, Row] = {}  # selection often makes one prompt of pools of several sizes

    def ask(self, batch: list[tuple[Entry, list[Tool]]]) -> list[Row]:
        prompts = [self._prompt(entry, pool) for entry, pool in batch]
        keys = [(tuple(prompt.ids), prompt.grammar) for prompt in prompts]
        if new := {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self._answers}:
            answer = self._under_grammar if self.serving.grammar else self._freely
            self._answers |= dict(zip(new, answer(list(new.values())), strict=True))
        rows = []
        for (entry, pool), prompt, key in zip(batch, prompts, keys, strict=True):
            names = [tool["name"] for tool in pool]
            is_retrieved = all(tool in prompt.shown for tool in entry.needed)
            row: Row = {"id": entry.id} | self._answers[key] | {"pool": names, "retrieved": is_retrieved}
            row |= {"shown": [tool["name"] for tool in prompt.shown]} if self.serving.select else {}
            rows.append(row | score(entry, row["output"], names))
        return rows

    def _prompt(self, entry: Entry, pool: list[Tool]) -> ToolPrompt:
        request = ToolRequest(
            entry.conversation, pool, self.serving.tool_choice, copies=copies_of_prompt(self.model, {})
        )
        try:
            prompt = self.caller.prepare(self.prompter, request, has_grammar=self.serving.grammar)
        except NoRoom as error:  # as a user would get no call
            warnings.warn(f"{entry.id} counts as unanswered. {error}", stacklevel=2)
            return ToolPrompt([], [], None)
        cure = "Use smaller pools, --select or fewer --max-new-tokens."
        require_room(self.model, len(prompt.ids) + self.evaluation.max_new_tokens, cure, may_extrapolate=True)
        return prompt

    def _under_grammar(self, prompts: list[ToolPrompt]) -> list[Row]:
        """A model that is shown no tool can make no call."""
        asked = [prompt for prompt in prompts if prompt.shown]
        written = iter(self.caller.write(self.prompter, asked, self.evaluation.max_new_tokens) if asked else ())
        return [self._row_of(prompt, next(written) if prompt.shown else []) for prompt in prompts]

    def _row_of(self, prompt: ToolPrompt, ids: list[int]) -> Row:
        """The output is the calls that a user would get, at once or after a yes."""
        try:
            reply = self.caller.read_reply(self.prompter, prompt, ids, len(ids) < self.evaluation.max_new_tokens)
        except InvalidReply as error:
            return {"output": "", "text": str(error), "proposed": False}
        calls = [call._asdict() for call in (*reply.calls, *reply.proposed)]
        output = json.dumps(calls, ensure_ascii=False) if calls or reply.is_finished else ""
        return {"output": output, "text": reply.text, "proposed": bool(reply.proposed)}

    def _freely(self, prompts: list[ToolPrompt]) -> list[Row]:
        asked = [prompt for prompt in prompts if prompt.ids]
        template = self.prompter.template
        processors = LogitsProcessorList()
        outputs = list[str]()
        if asked:
            if self.evaluation.constrained:
                processors.append(self._holding_names(asked))
            rows = [prompt.ids for prompt in asked]
            longest = self.evaluation.max_new_tokens
            outputs = continuations(self.model, self.tokenizer, rows, longest, logits_processor=processors)
        # Without its opening, a thought that was cut short would pass for the answer.
        opening = self.prompter.open_reasoning if template is None else template.opened_thought
        return [{"output": opening + outputs.pop(0) if prompt.ids else ""} for prompt in prompts]

    def _holding_names(self, prompts: list[ToolPrompt]) -> GrammarLogitsProcessor:
        """Lets each reply call only the tools that its prompt shows, with any arguments, or make no call."""
        form = self.prompter.supported_format()
        lexicon = lexicon_of(self.tokenizer, self.caller.ends(self.prompter))
        no_call = f'{SPACE} "[" "]"' if form == PYTHON_LIST else ANY_TEXT
        grammars = []
        for prompt in prompts:
            grammar = Grammar(lexicon)
            reply = form.grammar(grammar, prompt.shown, is_single=False, words=no_call, names_only=True)
            grammars.append(grammar.finish(reply, self.prompter.open_reasoning))
        return GrammarLogitsProcessor(lexicon, grammars)
