"""`CallFormat` describes how a model writes its calls. From it they are written, parsed and constrained."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from read_twice.text.encoding import shared_start
from read_twice.text.tool_definitions import Schema, Tool, arguments_schema, definitions_of, give_up
from read_twice.tools.calls import Call
from read_twice.tools.grammar import ANY_TEXT, SPACE, Grammar, literal

MARKED = re.compile(r"\s*(?:<[^>]*>|\[[A-Z_]+\])")  # an opening that no ordinary text has
WITHOUT_EFFECT = {
    "title",
    "description",
    "default",
    "examples",
    "nullable",
    "optional",
    "$schema",
    "$defs",
    "definitions",
}
PYTHON_WORDS = {"True": True, "False": False, "None": None}


class Keywords(NamedTuple):
    """Arguments that are written one by one: `first` KEY `assign` VALUE `end` (`between` KEY ...) `last`, or `none`.

    Attributes:
        quote: what stands before and after a string. With a double quote it is JSON's, and otherwise not escaped.
        is_python: whether true is written as True.
    """

    first: str
    assign: str
    end: str
    between: str
    last: str
    none: str
    quote: tuple[str, str]
    is_python: bool


class Parsed(NamedTuple):
    """A reply's `words`, which come before any calls, and those of its `calls` that it finished."""

    words: str
    calls: list[Call]


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening` NAME ARGUMENTS (`between` NAME ARGUMENTS)... `closing`.

    Attributes:
        between: None if a reply can hold only one call.
        arguments: their `Keywords`, or else the text between a name and its arguments as one JSON object.
        separators: of that JSON.
    """

    opening: str
    between: str | None
    closing: str
    arguments: Keywords | str
    separators: tuple[str, str] = (", ", ": ")

    @property
    def trigger(self) -> str | None:
        """The mark after which words have ended. Without one, a reply is either words or calls from its start."""
        return found[0].strip() if (found := MARKED.match(self.opening)) else None

    def write(self, calls: Sequence[Call]) -> str:
        written = [call.name + self._written_arguments(call.arguments) for call in calls]
        return self.opening + (self.between or f"{self.closing}\n{self.opening}").join(written) + self.closing

    def _written_arguments(self, given: dict[str, Any]) -> str:
        form = self.arguments
        if isinstance(form, str):
            return form + json.dumps(given, ensure_ascii=False, separators=self.separators)
        items = [f"{key}{form.assign}{_written_value(value, form)}{form.end}" for key, value in given.items()]
        return form.first + form.between.join(items) + form.last if items else form.none

    # Constraining

    def grammar(
        self, grammar: Grammar, tools: Sequence[Tool], is_single: bool, words: str | None, names_only: bool = False
    ) -> str:
        """A reply of valid calls to these tools. It may instead be `words`, an expression, which may be ANY_TEXT.

        With `names_only`, the arguments are free.
        """
        call = grammar.rule("")  # its body is known only once its parts are, which refer to it
        place = len(grammar.rules) - 1

        def after(text: str) -> str:
            """The text, and then the end or another call. Lexemes must be whole, as the lexer does not go back."""
            ends = [grammar.marks(text + self.closing)]
            more = [] if is_single or self.between is None else [f"{grammar.marks(text + self.between)} {call}"]
            return f"({' | '.join(ends + more)})"

        if names_only:
            grammar.rules[place] += self._call_with_free_arguments(grammar, tools, after, call)
        else:
            grammar.rules[place] += " | ".join(self._call_rule(grammar, tool, after) for tool in tools)
        calls = f"{SPACE} {grammar.marks(self.opening)} {call}"
        if words != ANY_TEXT:
            return calls if words is None else f"{calls} | {words}"
        if self.trigger is None:
            return rf"{calls} | /[ \n]{{0,2}}[^\s{re.escape(self.opening[0])}](?s:.*)/"
        if self.trigger in grammar.lexicon.special:
            return f"{ANY_TEXT} ({grammar.marks(self.opening)} {call})?"
        rest = self.opening.partition(self.trigger)[2]
        return f"{ANY_TEXT} | {grammar.until(self.trigger)} {grammar.marks(rest)} {call}"

    def _call_with_free_arguments(
        self, grammar: Grammar, tools: Sequence[Tool], after: Callable[[str], str], call: str
    ) -> str:
        form = self.arguments

        def any_name(followed_by: str) -> str:
            return f"({' | '.join(grammar.marks(tool['name'] + followed_by) for tool in tools)})"

        if isinstance(form, str):
            return f"{any_name(form)} {grammar.json({'type': 'object'}, self.separators)} {after('')}"
        if form.first == "(":
            return f"{any_name(form.first)} {grammar.balanced_text()} {after(form.last)}"
        # In tags, the arguments run up to the first mark that can end a call.
        rest = grammar.until(form.last + self.closing)
        if self.between is not None and self.between.startswith(self.closing):
            rest += f" ({grammar.marks(self.between.removeprefix(self.closing))} {call})?"
        elif self.between is not None:
            rest = f"({rest} | {grammar.until(form.last + self.between)} {call})"
        without_arguments = [after(tool["name"] + form.none) for tool in tools]
        return " | ".join([f"{any_name(form.first)} {rest}", *without_arguments])

    def _call_rule(self, grammar: Grammar, tool: Tool, after: Callable[[str], str]) -> str:
        schema = arguments_schema(tool)
        form = self.arguments
        name = tool["name"]
        if isinstance(form, str):
            return f"{grammar.marks(name + form)} {grammar.json(schema, self.separators)} {after('')}"
        parameters = schema.get("properties", {})
        required = schema.get("required", ())
        if beyond := schema.keys() - WITHOUT_EFFECT - {"type", "properties", "required", "additionalProperties"}:
            give_up(tool, f"`{min(beyond)}`", "this model writes its arguments one by one")
        # From the last parameter back: what may follow once one has been written, and once none has.
        later = after(form.last)
        from_start = after(name + form.none)
        for key, parameter in reversed(parameters.items()):
            rest = grammar.rule(f"{self._value_rule(grammar, tool, key, parameter, schema)} {later}")
            as_later, as_first = (grammar.marks(lead + key + form.assign) for lead in (form.between, name + form.first))
            later = grammar.rule(f"{as_later} {rest}" + ("" if key in required else f" | {later}"))
            from_start = grammar.rule(f"{as_first} {rest}" + ("" if key in required else f" | {from_start}"))
        return from_start

    def _value_rule(self, grammar: Grammar, tool: Tool, key: str, parameter: Any, whole: Schema) -> str:
        """A value, and the `end` after it."""
        form = self.arguments
        parameter = parameter if isinstance(parameter, dict) else {}
        assert isinstance(form, Keywords)
        end = grammar.marks(form.end)
        as_json = grammar.json(parameter | definitions_of(whole), self.separators)
        if form.is_python and parameter.get("type") == "boolean" and not parameter.keys() & {"enum", "const"}:
            return f'("True" | "False") {end}'
        if form.quote == ('"', '"') or not _is_text(parameter):
            return f"{as_json} {end}"
        opening, closing = form.quote
        rules = parameter.keys() - WITHOUT_EFFECT - {"type"}
        if form.quote == ("'", "'"):  # Python takes JSON's strings too, which can say all that a schema asks
            choices = [repr(choice) for choice in parameter.get("enum", ())] if rules == {"enum"} else []
            plain = [*map(literal, choices)] if rules else [r"/'[^'\\\n\r\x00]*'/"]
            return f"({' | '.join([*plain, as_json])}) {end}"
        if rules == {"enum"}:
            return f"({' | '.join(grammar.marks(f'{opening}{x}{closing}{form.end}') for x in parameter['enum'])})"
        if rules:
            give_up(tool, f"`{min(rules)}` of its parameter `{key}`", "this model writes strings without quotes")
        return f"{grammar.marks(opening)} {grammar.until(closing + form.end)}"

    # Parsing

    def start_of_calls(self, text: str) -> int | None:
        """Where a reply that followed the grammar leaves its words, or may be about to."""
        mark = self.trigger or self.opening[0]
        if self.trigger is None:
            return 0 if text.lstrip().startswith(mark) else None
        if mark in text:
            return text.index(mark)
        return next((len(text) - n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), None)

    def parse(self, text: str, tools: Sequence[Tool]) -> Parsed:
        """Of a reply that followed the grammar, whole or cut short."""
        start = self.start_of_calls(text)
        if start is None or (self.trigger is not None and self.trigger not in text):
            return Parsed(text, [])
        calls = list[Call]()
        rest = text[start:].lstrip()
        lead = self.opening.lstrip()
        with suppress(ValueError, SyntaxError, RecursionError):  # where it was cut
            while lead is not None and rest.startswith(lead):
                call, rest = self._read_call(rest[len(lead) :], tools)
                calls.append(call)
                lead = self.between  # type: ignore[assignment]
        return Parsed(text[:start].rstrip(), calls)

    def _read_call(self, text: str, tools: Sequence[Tool]) -> tuple[Call, str]:
        """The call that the text starts with, and the rest. A ValueError if it is not all there."""
        form = self.arguments
        leads = [form] if isinstance(form, str) else [form.first, form.none]
        tool = max(
            (tool for tool in tools if text.startswith(tuple(tool["name"] + lead for lead in leads))),
            key=lambda tool: len(tool["name"]),
        )
        text = text[len(tool["name"]) :]
        if isinstance(form, str):
            arguments, end = json.JSONDecoder().raw_decode(text, len(form))
            return Call(tool["name"], arguments), text[end:]
        parameters = (tool.get("parameters") or {}).get("properties") or {}
        arguments = {}
        lead = form.first
        while key := next((key for key in parameters if text.startswith(lead + key + form.assign)), None):
            arguments[key], text = _read_value(text[len(lead + key + form.assign) :], parameters[key], form)
            lead = form.between
        ending = form.last if arguments else form.none
        if not text.startswith(tuple(ending + after for after in (self.closing, self.between) if after is not None)):
            raise ValueError("the call is not finished")
        return Call(tool["name"], arguments), text[len(ending) :]


def _is_text(parameter: Any) -> bool:
    return isinstance(parameter, dict) and str(parameter.get("type")).split(",")[0] in ("string", "str", "any")


def _written_value(value: Any, form: Keywords) -> str:
    if form.quote == ("'", "'"):
        return repr(value)
    if isinstance(value, str) and form.quote != ('"', '"'):
        return value.join(form.quote)
    return repr(value) if form.is_python and isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def _read_value(text: str, parameter: Any, form: Keywords) -> tuple[Any, str]:
    """The value that the text starts with, and what follows its `end`."""
    opening, closing = form.quote
    value: Any
    if word := next((word for word in PYTHON_WORDS if text.startswith(word) and not _is_text(parameter)), None):
        value = PYTHON_WORDS[word]
        end = len(word)
    elif quoted := opening == "'" and re.match(r"'(?:[^'\\]|\\.)*'", text):
        value = ast.literal_eval(quoted[0])
        end = quoted.end()
    elif _is_text(parameter) and opening not in ("'", '"'):
        stop = text.index(closing + form.end, len(opening))
        value = text[len(opening) : stop]
        end = stop + len(closing)
    else:
        value, end = json.JSONDecoder().raw_decode(text)
    if not text.startswith(form.end, end):
        raise ValueError("the value is not finished")
    return value, text[end + len(form.end) :]


PYTHON_KEYWORDS = Keywords(
    first="(", assign="=", end="", between=", ", last="", none="(", quote=("'", "'"), is_python=True
)
PYTHON_LIST = CallFormat(opening="[", between="), ", closing=")]", arguments=PYTHON_KEYWORDS)
ONE_A_LINE = CallFormat(
    opening="[", between=")]\n[", closing=")]", arguments=PYTHON_KEYWORDS._replace(quote=('"', '"'))
)


def learn_format(write: Callable[[list[Call]], str]) -> CallFormat | None:
    """The format in which `write`, such as a chat template, puts calls. None if it is not of this shape.

    `write` gives "" for calls that it refuses.
    """
    first = "zq0first"
    second = "zq0second"
    keys = ("zq0a", "zq0b")
    text = "zq0text"
    with suppress(ValueError):  # from a split that finds no mark, or finds it twice
        opening, after_name = write([Call(first, {keys[0]: 7531, keys[1]: 8642})]).split(first)
        for separators in ((", ", ": "), (",", ":")):
            as_json = json.dumps(dict(zip(keys, (7531, 8642), strict=True)), separators=separators)
            if as_json in after_name:
                before_arguments, closing = after_name.split(as_json)
                last = as_json
                arguments: Keywords | str = before_arguments
                break
        else:
            arguments, closing = _learn_keywords(lambda given: write([Call(first, given)]).split(first)[1], keys, text)
            separators = (", ", ": ")
            last = f"8642{arguments.end}{arguments.last}"
        calls = [Call(first, {keys[0]: 7531, keys[1]: 8642}), Call(second, {keys[0]: text, keys[1]: [True]})]
        both = write(calls)
        between = both.partition(second)[0].partition(last)[2] if second in both else None
        found = CallFormat(opening, between, closing, arguments, separators)
        if opening and found.write(calls[:1]) == write(calls[:1]):
            return found
    return None


def _learn_keywords(write: Callable[[dict[str, Any]], str], keys: tuple[str, str], text: str) -> tuple[Keywords, str]:
    """And the format's `closing`. `write` gives all that follows a call's name."""
    first, assign, between, _, tail = re.split(f"{keys[0]}|7531|{keys[1]}|8642", write({keys[0]: 7531, keys[1]: 8642}))
    before, after = write({keys[0]: text}).split(text)
    quote = before.removeprefix(first + keys[0] + assign), after.removesuffix(tail)
    shared = between[: shared_start(between, tail)]
    end = shared[: shared.rfind(">") + 1]
    bare = write({})
    closing = bare[len(bare) - shared_start(tail[len(end) :][::-1], bare[::-1]) :]
    last = tail[len(end) :].removesuffix(closing)
    none = bare.removesuffix(closing)
    if not any((*quote, end)):
        raise ValueError("nothing says where a string ends")
    keywords = Keywords(
        first=first,
        assign=assign,
        end=end,
        between=between[len(end) :],
        last=last,
        none=none,
        quote=quote,
        is_python="True" in write({keys[0]: True}),
    )
    return keywords, closing
