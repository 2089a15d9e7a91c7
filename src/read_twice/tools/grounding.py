"""Traces the values in an untrained model's calls to the conversation. Nothing here changes a call.

Such a model has two habits: it invents what it was not told, and it stops after one call where a request lists several
things. The rules know English only. In another language, they ask more often than is needed.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from read_twice.documents.units import hash_of
from read_twice.documents.words import FUNCTION_WORDS
from read_twice.text.tool_definitions import Tool
from read_twice.tools.call_format import CallFormat
from read_twice.tools.calls import Call
from read_twice.tools.catalogue import spaced, text_of_tool
from read_twice.tools.prompts import resolved
from read_twice.tools.schemas import leaves

NUMBER = re.compile(r"\d+(?:,\d{3}\b)*(?:\.\d+)?")
UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen""".split()  # noqa: SIM905
TENS = "twenty thirty forty fifty sixty seventy eighty ninety hundred".split()  # noqa: SIM905
NUMBER_WORDS = {word: n for n, word in enumerate(UNITS)} | {word: 10 * n for n, word in enumerate(TENS, 2)}
SPELLED = re.compile(rf"\b({'|'.join(NUMBER_WORDS)})(?:(?<=ty)[ -]({'|'.join(UNITS[1:10])}))?\b")
PRONOUN_ONE = re.compile(r"\b(the|this|that|which|another|each) one\b")
QUANTITY = re.compile(r"\b(minute|hour|day|week|fortnight|month|year|decade|century|dozen|half|quarter|couple|twice)\b")
SCALES = (1, 100, 0.01, 1e3, 1e-3, 1e6, 1e9, 60, 12)  # as between 5% and 0.05, 2 million and 2000000, or two units
CODE = re.compile(r"[A-Z]{2,5}|[a-z]{2}")  # such as that of a currency, a share or a language, which stands for a name
STEM = 4  # letters by which two words are taken for forms of one
LISTING = re.compile(r"\b(and|or|also|then|another|as well|what (if|about)|compare|versus|vs)\b", re.IGNORECASE)
NAME = re.compile(r"(?<=[\w,] )[A-Z]\w+|(?<=[ (\[]['\"])\w+|\b\w+\.[a-z]{2,}")  # a capital, a quotation or a file
ITEM = re.compile(r"\b(?:and|or|if it is) (?:(?:an?|the|for|in|of|to|from|also|then) )*([^\W\d]{3,})")
RELUCTANCE = 4.0  # logits by which the end of a reply is lowered, while something that was listed is in no call


class Source(IntEnum):
    """Where a value is in the conversation: nowhere, perhaps in other words, or plainly there."""

    NOWHERE = 0
    DERIVED = 1
    SAID = 2


def _numbers(text: str) -> set[float]:
    words = SPELLED.findall(PRONOUN_ONE.sub("", text.lower()))
    spelled = {float(NUMBER_WORDS[first] + NUMBER_WORDS.get(second, 0)) for first, second in words}
    return spelled | {float(found.replace(",", "")) for found in NUMBER.findall(text)}


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in spaced(text).lower().split()}


def _substance(text: str) -> set[str]:
    return {word[:STEM] for word in spaced(text).lower().split() if hash_of(word) not in FUNCTION_WORDS}


def _values_text(calls: Sequence[Call]) -> str:
    values = [leaf for call in calls for leaf in leaves(call.arguments)]
    return " ".join(f"{value:f}" if isinstance(value, float) else str(value) for value in values)


def _used_numbers(calls: Sequence[Call]) -> set[float]:
    return {round(number / scale, 9) for number in _numbers(_values_text(calls)) for scale in SCALES[:7]}


class Grounding:
    """`said` is all the conversation's text, and `request` the user's latest message."""

    def __init__(self, said: str, request: str, tools: Sequence[Tool]) -> None:
        self.said = said.lower()
        self.request = request
        self.numbers = _numbers(said)
        self.stems = _stems(said)
        self.tools = {tool["name"]: tool for tool in tools}
        self.listed: set[float | str] = set()  # values in the request that some call should have
        if LISTING.search(request):
            described = _stems(" ".join(f"{tool['name']} {tool.get('description', '')}" for tool in tools))
            words = _stems(" ".join([*NAME.findall(request), *ITEM.findall(request)])) - described
            self.listed = {*(float(found.replace(",", "")) for found in NUMBER.findall(request)), *words}

    def missing(self, call: Call) -> list[str]:
        """Its required arguments that are nowhere in the conversation."""
        return [name for name in self._required(call) if self._source(call, name) == Source.NOWHERE]

    def guessed(self, call: Call) -> list[str]:
        """Its arguments that are not plainly in the conversation."""
        return [name for name in call.arguments if self._source(call, name) != Source.SAID]

    def is_setting(self, call: Call, name: str) -> bool:
        """Whether an argument is an optional choice among a few, such as a unit."""
        is_choice = isinstance(call.arguments[name], bool) or "enum" in self._parameter(call, name)
        return is_choice and name not in self._required(call)

    def _required(self, call: Call) -> list[str]:
        listed = (self.tools[call.name].get("parameters") or {}).get("required") or ()
        return [name for name in call.arguments if name in listed]

    def _parameter(self, call: Call, name: str) -> dict[str, Any]:
        schema = self.tools[call.name].get("parameters") or {}
        return resolved((schema.get("properties") or {}).get(name), schema)

    def _source(self, call: Call, name: str) -> Source:
        value = call.arguments[name]
        parameter = self._parameter(call, name)
        if value == parameter.get("default") or "const" in parameter or parameter.get("enum") == [value]:
            return Source.SAID
        return self._source_of(value, call, name)

    def _source_of(self, value: Any, call: Call, name: str) -> Source:
        """A flag counts as said if a word of its name was, and a list or an object if any of its values does."""
        if isinstance(value, bool):
            return Source.SAID if _substance(name) & self.stems else Source.DERIVED
        if isinstance(value, int | float):
            return self._source_of_number(value, call)
        if isinstance(value, str):
            return self._source_of_text(value, call, name)
        inner = () if value is None else leaves(value)
        return max((self._source_of(leaf, call, name) for leaf in inner), default=Source.NOWHERE)

    def _source_of_number(self, value: float, call: Call) -> Source:
        size = min(abs(value), 1e300)
        if any(abs(size - scale * number) <= 1e-9 * size for number in self.numbers for scale in SCALES):
            return Source.SAID
        numbers = _numbers(self.request)
        is_implied = bool(numbers) and value in (0, 1)  # as a speed "from rest" is, or the factor of "x"
        has_a_source = is_implied or numbers - _used_numbers([call]) or QUANTITY.search(self.request.lower())
        return Source.DERIVED if has_a_source else Source.NOWHERE

    def _source_of_text(self, value: str, call: Call, name: str) -> Source:
        """Words such as "the file" only stand in for a value, so those of the tool's name are no evidence."""
        stems = _substance(value) - _stems(f"{call.name} {name}")
        is_quoted = bool(value.strip()) and re.search(rf"(?<![a-z]){re.escape(value.lower())}", self.said)
        is_a_choice = "enum" in self._parameter(call, name)
        is_a_stand_in = not stems and not is_a_choice and bool(_stems(value) & _stems(f"{call.name} {name} it that"))
        if is_quoted and not is_a_stand_in:
            return Source.SAID
        if 2 * len(stems & self.stems) >= len(stems) > 0:
            return Source.SAID
        unused = _substance(self.request) - _stems(f"{text_of_tool(self.tools[call.name])} {_values_text([call])}")
        has_a_source = _numbers(value) & self.numbers or (CODE.fullmatch(value) and any(map(str.isalpha, unused)))
        return Source.DERIVED if has_a_source else Source.NOWHERE

    def is_echo(self, call: Call, earlier: Sequence[Call]) -> bool:
        """Whether it repeats an earlier call, with no change but to values that nobody said."""
        others = [other.arguments for other in earlier if other.name == call.name]
        changes = [[name for name, x in call.arguments.items() if other.get(name, x) != x] for other in others]
        return bool(changes) and not any(self._is_new_subject(call, name) for name in min(changes, key=len))

    def _is_new_subject(self, call: Call, name: str) -> bool:
        """A name may be in other words, as a share's code is. Almost any number or flag could be derived."""
        return self._source(call, name) >= (Source.DERIVED if isinstance(call.arguments[name], str) else Source.SAID)

    def unused(self, calls: Sequence[Call]) -> set[float | str]:
        """What the request lists, and none of the calls has."""
        names = " ".join(name for call in calls for name in call.arguments)
        return self.listed - _used_numbers(calls) - _stems(f"{_values_text(calls)} {names}")

    def wants_more(self, calls: Sequence[Call]) -> bool:
        """Whether something listed is still in no call, and the last call was of use."""
        *before, last = calls
        is_new_tool = not any(call.name == last.name for call in before)
        return (is_new_tool or self.unused(calls) != self.unused(before)) and bool(self.unused(calls))


class KeepCalling(LogitsProcessor):
    """Lowers the end of a reply while its row's grounding wants more, and raises it after an echo.

    It serves one `generate`.
    """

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
                if not calls or written[-1] in self.ends:
                    continue
                if grounding.is_echo(calls[-1], calls[:-1]):
                    scores[row, self.ends] += 2 * RELUCTANCE
                elif grounding.wants_more(calls):
                    scores[row, self.ends] -= RELUCTANCE
        return scores
