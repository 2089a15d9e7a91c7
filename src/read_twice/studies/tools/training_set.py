"""Turns conversations into examples: drops what overlaps the evaluation, and pads each pool with distractors."""

import random
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from read_twice.documents.select import Budget
from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.studies.tools.conversations import Turn
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.pools import Pools, Retrieval, words
from read_twice.support.checks import require
from read_twice.text.messages import Message
from read_twice.text.templates import Renderer
from read_twice.text.tool_definitions import type_name
from read_twice.tools.calls import Call, is_writable, write_calls
from read_twice.tools.prompts import Prompting, ToolPrompter, calls_of
from read_twice.training.chats import SEAL_RESULT
from read_twice.training.corpus import TokenizedSet


def _flaw(turn: Turn, known: dict[str, Tool], overlap: Overlap) -> str | None:
    names = {call.name for call in turn.calls}
    if any(map(overlap.has_question, turn.asked)):
        return "a question of the evaluation"
    if any(name in overlap for name in names):
        return "a function of the evaluation"
    if not all(name in known or any(tool["name"] == name for tool in turn.tools) for name in names):
        return "a call to a function that has no definition"
    if not all(map(is_writable, turn.calls)):
        return "a name that is not Python's"
    if SEAL_RESULT.search(write_calls(turn.calls)):
        return "a call that needs another's result"
    return None


def _typed(arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
    """Unquotes numbers where the schema asks for one. Some data sets quote them, and a model would learn that."""
    patterns = {"integer": r"-?\d{1,18}", "float": r"-?\d{1,18}(\.\d+)?"}
    typed = dict(arguments)
    for name, value in arguments.items():
        pattern = patterns.get(type_name(tool["parameters"]["properties"].get(name, {}).get("type")))
        if pattern and isinstance(value, str) and re.fullmatch(pattern, value):
            typed[name] = float(value) if "." in value else int(value)
    return typed


def _messages(turn: Turn, calls: Sequence[Call], names: dict[str, str]) -> list[Message]:
    """The turn's conversation with the pool's `names` for its tools, and with `calls` as those of its reply."""

    def with_calls(message: Message, made: Sequence[Call]) -> Message:
        pairs = zip(message["tool_calls"], made, strict=True)
        return message | {"tool_calls": [given | {"function": call._asdict()} for given, call in pairs]}

    def renamed(message: Message) -> Message:
        if "tool_calls" not in message:
            return message | ({"name": names.get(message["name"], message["name"])} if "name" in message else {})
        made = (Call(**call["function"]) for call in message["tool_calls"])
        return with_calls(message, [Call(names.get(name, name), given) for name, given in made])

    *earlier, reply = turn.messages
    return [*map(renamed, earlier), with_calls(reply, calls) if calls else reply]


@dataclass(frozen=True)
class Sampling:
    """How turns become examples. A pool has a random size up to `max_tools`.

    With an `order`, pools are retrieved by BM25, as in the evaluation. Without, a pool is shuffled, and holds the
    called tools, then the others that the conversation offered, then any others. Each turn is drawn `draws` times, and
    a share `renamed` of the pools get new names.
    """

    prompting: Prompting
    max_tools: int = 24
    max_length: int = 8192
    order: str | None = None
    single_calls: bool = False
    renamed: float = 0.0
    draws: int = 1


def answer_ends(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The chat template's end of turn, and then the tokenizer's end of text if that is another token."""
    ends = (Renderer(tokenizer).turn_end, tokenizer.eos_token_id)
    return [token for token in dict.fromkeys(ends) if token is not None]


class TrainingData:
    """The turns that can be trained on, and distractors. No tool of either is named like one of the evaluation."""

    def __init__(self, turns: Sequence[Turn], listed: Sequence[Tool], overlap: Overlap) -> None:
        self.overlap = overlap
        self.known = {tool["name"]: tool for tool in listed}
        self.tools = {tool["name"]: tool for turn in turns for tool in turn.tools} | self.known
        self.distractors = [tool for name, tool in self.tools.items() if name not in overlap]
        flaws = [_flaw(turn, self.known, overlap) for turn in turns]
        self.turns = [turn for turn, flaw in zip(turns, flaws, strict=True) if flaw is None]
        self.total = len(turns)
        self.dropped = Counter(filter(None, flaws))

    def examples(
        self, tokenizer: PreTrainedTokenizerBase, sampling: Sampling, seed: int, slots: int | None = None
    ) -> tuple[TokenizedSet, str]:
        """The examples, and a line for each reason for which turns were dropped.

        For a model with `slots`, a pool loses tools that are not called until its prompt fits, as in `Toolbox`.
        """
        require(tokenizer.eos_token_id is not None, "The tokenizer has no `eos_token` to end an answer with; add one.")
        examples = TokenizedSet()
        dropped = self.dropped.copy()
        rng = random.Random(seed)
        turns = []
        for turn in self.turns:
            if len({call.name for call in turn.calls}) > sampling.max_tools:
                dropped["more functions than a pool holds"] += 1
            elif sampling.single_calls and len(turn.calls) != 1:
                dropped["not making exactly one call"] += 1
            else:
                turns.append(turn)
        too_long = set()
        over_slots = set()
        refused = set()
        prompter = ToolPrompter(tokenizer, sampling.prompting)
        for number, shown in self._pools(turns, sampling, rng):
            turn = turns[number]
            names = {tool["name"]: tool["name"] for tool in shown}
            for tool in shown if sampling.renamed and rng.random() < sampling.renamed else ():
                name = new_name(tool, rng, self.overlap)
                names[tool["name"]] = tool["name"] if name in (*names, *names.values()) else name
            pool = [tool | {"name": names[tool["name"]]} for tool in shown]
            tools = {tool["name"]: tool for tool in shown}
            calls = [Call(names[name], _typed(given, tools[name])) for name, given in turn.calls]
            try:
                prompt, answer = _example_within(slots, prompter, pool, _messages(turn, calls, names))
            except ValueError:
                refused.add(number)
                continue
            if slots is not None and len(prompt) > slots:
                over_slots.add(number)
            elif len(ids := [*prompt, *answer]) > sampling.max_length:
                too_long.add(number)
            else:
                examples.add(ids, len(prompt))
        dropped += Counter({"more tokens than --max-length": len(too_long)})
        dropped += Counter({"a prompt longer than the model's slots": len(over_slots)})
        dropped += Counter({"what the chat template refuses or leaves out (--style json shows it)": len(refused)})
        lines = "".join(f"Dropped {n:,} of {self.total:,} turns, for {why}.\n" for why, n in dropped.most_common())
        require(
            len(examples),
            f"No example is left. {' '.join(lines.split())}" if lines else "The data holds no tool calls.",
        )
        return examples, lines

    def _pools(self, turns: list[Turn], sampling: Sampling, rng: random.Random) -> Iterator[tuple[int, list[Tool]]]:
        offers = [{tool["name"]: tool for tool in turn.tools if tool["name"] not in self.overlap} for turn in turns]
        called = [
            {call.name: offered.get(call.name) or self.known[call.name] for call in turn.calls}
            for turn, offered in zip(turns, offers, strict=True)
        ]
        entries = [Entry(str(n), turn.request, list(called[n].values()), turn.calls) for n, turn in enumerate(turns)]
        index = Pools(entries, self.distractors) if sampling.order and turns and self.distractors else None
        for number in list(range(len(turns))) * sampling.draws:
            pool = dict(called[number])
            size = rng.randint(max(1, len(pool)), sampling.max_tools)
            if index is not None and sampling.order and pool:  # a retrieved tool might fit a request that needs none
                yield number, index.pool(entries[number], size, Retrieval(sampling.order, seed=rng.getrandbits(32)))
                continue
            for tool in (*offers[number].values(), *rng.sample(self.distractors, min(len(self.distractors), size))):
                if len(pool) < size:
                    pool.setdefault(tool["name"], tool)
            yield number, rng.sample(list(pool.values()), len(pool))


def _example_within(
    slots: int | None, prompter: ToolPrompter, pool: list[Tool], messages: list[Message]
) -> tuple[list[int], list[int]]:
    called = {call.name for call in calls_of(messages[-1])}
    spare = [tool for tool in pool if tool["name"] not in called][not called :]
    prompt, answer = prompter.example(pool, messages)
    while slots is not None and len(prompt) > Budget(slots).prompt and spare:
        pool.remove(spare.pop())
        prompt, answer = prompter.example(pool, messages)
    return prompt, answer


def new_name(tool: Tool, rng: random.Random, taken: Container[str] = ()) -> str:
    """Two to four words of its name and description, as snake_case, dotted.snake_case or camelCase."""
    known = [word for word in words(f"{tool['name']} {tool.get('description', '')}") if len(word) > 2]
    known = list(dict.fromkeys(known))
    if len(known) < 2:
        return tool["name"]
    first, *rest = rng.sample(known, min(len(known), rng.randint(2, 4)))
    snake = "_".join(rest)
    name = rng.choice([f"{first}_{snake}", f"{first}.{snake}", first + "".join(map(str.title, rest))])
    return name if name not in taken and is_writable(Call(name, {})) else tool["name"]
