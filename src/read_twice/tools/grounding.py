"""Traces the values in an untrained model's calls to the conversation. It changes no call.

Such a model has two habits: it invents what it was not told, and it stops after one call where a request lists several
things. The rules know English only. In another language, they ask more often than is needed.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from read_twice.text.tool_definitions import Tool
from read_twice.tools.call_format import CallFormat
from read_twice.tools.calls import Call
from read_twice.tools.schemas import leaves

NUMBER = re.compile(r"\d+(?:,\d{3}\b)*(?:\.\d+)?")
NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
PRONOUN_ONE = re.compile(r"\b(the|this|that|which|another|each) one\b")
SCALES = (1, 100, 0.01, 1e3, 1e-3, 1e6, 1e9, 60, 12)  # as between 5% and 0.05, 2 million and 2000000, or two units
STEM = 4  # letters by which two words are taken for forms of one
LISTING = re.compile(r"\b(and|or|also|then|another|as well|what (if|about))\b", re.IGNORECASE)
NAME = re.compile(r"(?<=[\w,] )[A-Z]\w+|(?<=[ (\[]['\"])\w+")  # a capital inside a sentence, or a quotation
ITEM = re.compile(r"\b(?:and|or|if it is) (?:(?:an?|the|for|in|of|to|from|also|then) )*([^\W\d]{3,})")
RELUCTANCE = 6.0  # logits by which the end of a reply is lowered, while something that was listed is in no call


def _numbers(text: str) -> set[float]:
    words = re.findall(r"\w+", PRONOUN_ONE.sub("", text.lower()))
    spelled = {float(NUMBER_WORDS.index(word)) for word in words if word in NUMBER_WORDS}
    return spelled | {float(found.replace(",", "")) for found in NUMBER.findall(text)}


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())}


class Grounding:
    """`said` is all the conversation's text, and `request` the user's latest message."""

    def __init__(self, said: str, request: str, tools: Sequence[Tool]) -> None:
        self.said = said.lower()
        self.numbers = _numbers(said)
        self.stems = _stems(said)
        self.tools = {tool["name"]: tool for tool in tools}
        self.listed: set[float | str] = set()  # values in the request that some call should have
        if LISTING.search(request):
            described = _stems(" ".join(f"{tool['name']} {tool.get('description', '')}" for tool in tools))
            words = _stems(" ".join([*NAME.findall(request), *ITEM.findall(request)])) - described
            self.listed = {*(float(found.replace(",", "")) for found in NUMBER.findall(request)), *words}

    def _was_said(self, name: str, value: Any) -> bool:
        """A flag counts if a word of its name was said."""
        if isinstance(value, bool):
            return bool({stem for stem in _stems(name) if len(stem) > 2} & self.stems)
        if isinstance(value, int | float):
            return any(
                abs(abs(value) - scale * number) <= 1e-9 * abs(value) for number in self.numbers for scale in SCALES
            )
        if isinstance(value, str):
            stems = _stems(value)
            return bool(value) and (value.lower() in self.said or 2 * len(stems & self.stems) >= len(stems) > 0)
        return isinstance(value, dict | list) and any(self._was_said(name, leaf) for leaf in leaves(value))

    def guessed(self, call: Call) -> list[str]:
        return [name for name, value in call.arguments.items() if not self._was_said(name, value)]

    def missing(self, call: Call) -> list[str]:
        required = (self.tools[call.name].get("parameters") or {}).get("required") or ()
        return [name for name in self.guessed(call) if name in required]

    def unused(self, calls: Sequence[Call]) -> set[float | str]:
        """What the request lists, and none of the calls has."""
        values = [leaf for call in calls for leaf in leaves(call.arguments)]
        text = " ".join(f"{value:f}" if isinstance(value, float) else str(value) for value in values)
        used = {round(number / scale, 9) for number in _numbers(text) for scale in SCALES[:7]}
        return self.listed - used - _stems(" ".join([text, *(name for call in calls for name in call.arguments)]))

    def wants_more(self, calls: Sequence[Call]) -> bool:
        """Whether something listed is still in no call, and the last call was of use."""
        *before, last = calls
        is_new_tool = not any(call.name == last.name for call in before)
        return (is_new_tool or self.unused(calls) != self.unused(before)) and bool(self.unused(calls))


class KeepCalling(LogitsProcessor):
    """Lowers the end of a reply after a call, while its row's grounding wants more. It serves one `generate`."""

    _may_be_skipped = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        form: CallFormat,
        ends: list[int],
        groundings: Sequence[Grounding | None],
    ) -> None:
        self.tokenizer = tokenizer
        self.form = form
        self.ends = ends
        self.groundings = groundings
        self.prompt_length: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
        scores = scores.clone()
        copies = len(input_ids) // len(self.groundings)
        may_end = (scores[:, self.ends] > -torch.inf).any(1).tolist()
        for row, written in enumerate(input_ids[:, self.prompt_length :].tolist()):
            if may_end[row] and (grounding := self.groundings[row // copies]) is not None:
                calls = self.form.parse(self.tokenizer.decode(written), list(grounding.tools.values())).calls
                if calls and written[-1] not in self.ends and grounding.wants_more(calls):
                    scores[row, self.ends] -= RELUCTANCE
        return scores
