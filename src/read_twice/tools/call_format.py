"""`CallFormat` describes how a model writes its calls. From it they are written, parsed and constrained."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from read_twice.text.encoding import shared_start
from read_twice.text.tool_definitions import Tool
from read_twice.tools.arguments import BARE_KEYS, JSON, JSON_QUOTE, PYTHON, PYTHON_QUOTE, ArgumentRules, Keywords
from read_twice.tools.calls import Call
from read_twice.tools.grammar import ANY_TEXT, SPACE, Grammar
from read_twice.tools.schemas import enforceable, normalised, parameters_of

MARKED = re.compile(r"\s*(?:<[^>]*>|\[[A-Z_]+\])")  # an opening that no ordinary text has
CALL_ID = "zq0callid"  # stands for the id that some models make up for each call
ANY_CALL_ID = "[a-zA-Z0-9]{9}"


class Parsed(NamedTuple):
    """A reply's `words`, which come before any calls, and those of its `calls` that it finished.

    `is_whole` is false if it began another.
    """

    words: str
    calls: list[Call]
    is_whole: bool = True


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening` NAME ARGUMENTS (`between` NAME ARGUMENTS)... `closing`.

    Attributes:
        between: None if a reply can hold only one call.
        arguments: their notation.
        naming: if there is any, the name does not come first, but after the arguments and this text.
        variant: another format that the same model writes.
    """

    opening: str
    between: str | None
    closing: str
    arguments: Keywords
    naming: str = ""
    variant: "CallFormat | None" = None

    @property
    def trigger(self) -> str | None:
        """The mark after which words have ended. Without one, a reply is either words or calls from its start."""
        return found[0].strip() if (found := MARKED.match(self.opening)) else None

    def _around_arguments(self, name: str) -> tuple[str, str]:
        return ("", self.naming + name) if self.naming else (name, "")

    def _write_call(self, call: Call) -> str:
        return self.arguments.write(call.arguments).join(self._around_arguments(call.name))

    def write(self, calls: Sequence[Call]) -> str:
        between = self.between or f"{self.closing}\n{self.opening}"
        return self.opening + between.join(map(self._write_call, calls)) + self.closing

    # Constraining

    def grammar(
        self, grammar: Grammar, tools: Sequence[Tool], is_single: bool, words: str | None, names_only: bool = False
    ) -> str:
        """A reply of valid calls to these tools. It may instead be `words`, an expression, which may be ANY_TEXT.

        With `names_only`, the arguments are free.
        """
        call = self._calls(grammar, tools, is_single, names_only)
        calls = f"{SPACE} {grammar.marks(self.opening)} {call}"
        if self.variant is not None:
            calls += f" | {self.variant.grammar(grammar, tools, is_single, None, names_only)}"
        if words != ANY_TEXT:
            return calls if words is None else f"{calls} | {words}"
        if grammar.has_channels:
            return f"{calls} | {grammar.answer(words)}"
        if self.trigger is None:
            return rf"{calls} | /[ \n]{{0,2}}[^\s{re.escape(self.opening[0])}](?s:.*)/"
        # A trigger that is a special token may also be spelled with ordinary ones, and then reads the same.
        triggers = [grammar.until_spelled(self.trigger)]
        if grammar.lexicon.has_special(self.trigger):
            triggers.append(grammar.until(self.trigger))
        rest = self.opening.partition(self.trigger)[2]
        return f"{ANY_TEXT} | ({' | '.join(triggers)}) {grammar.marks(rest)} {call}"

    def _calls(self, grammar: Grammar, tools: Sequence[Tool], is_single: bool, names_only: bool) -> str:
        """The rule for all that follows the `opening`."""
        call = grammar.rule("")

        def marks(text: str) -> str:
            before, has_id, rest = text.partition(CALL_ID)
            return grammar.around(before, f"/{ANY_CALL_ID}/", rest) if has_id else grammar.marks(text)

        def rule_of(tool: Tool) -> str:
            before, behind = self._around_arguments(tool["name"])

            def after(text: str) -> str:
                """The text, and then the end or another call. Lexemes must be whole, as the lexer never goes back."""
                closings = dict.fromkeys([self.closing, self.closing.rstrip()])
                ends = [marks(text + behind + closing) for closing in closings]
                more = [] if is_single or self.between is None else [f"{marks(text + behind + self.between)} {call}"]
                return f"({' | '.join(ends + more)})"

            if names_only and not self.arguments.is_json:
                return self._with_free_keywords(grammar, before, after, call)
            is_strict = bool(tool.get("strict"))
            parameters = {"type": "object"} if names_only else parameters_of(tool)
            rules = ArgumentRules(grammar, enforceable(parameters, tool["name"], is_strict), tool["name"], is_strict)
            head, has_id, rest = self.arguments.first.partition(CALL_ID)
            if not has_id:
                return rules.call(self.arguments, before, after)
            shorter = self.arguments._replace(first=rest, none=self.arguments.none.partition(CALL_ID)[2])
            return f"{marks(before + head + CALL_ID)} {rules.call(shorter, '', after)}"

        grammar.define(call, " | ".join(map(rule_of, tools)))
        return call

    def _with_free_keywords(self, grammar: Grammar, name: str, after: Callable[[str], str], call: str) -> str:
        form = self.arguments
        if form.first == "(":
            return f"{grammar.marks(name + form.first)} {grammar.balanced_text()} {after(form.last)}"
        # In tags, the arguments run up to the first mark that can end a call.
        closing = self.closing.rstrip()
        rest = grammar.until(form.last + closing)
        if self.between is not None and self.between.startswith(closing):
            more = f"{grammar.marks(self.between.removeprefix(closing))} {call}"
            rest += f" ({more} | {grammar.marks(self.closing.removeprefix(closing))})?"
        elif self.between is not None:
            rest = f"({rest} | {grammar.until(form.last + self.between)} {call})"
        return f"{grammar.marks(name + form.first)} {rest} | {after(name + form.none)}"

    # Parsing

    def start_of_calls(self, text: str) -> int | None:
        """Where a reply that followed the grammar leaves its words, or may be about to."""
        if (mark := self.trigger) is None:
            start = text.lstrip()
            openings = [form.opening for form in (self, self.variant) if form is not None]
            return 0 if any(start.startswith(own) or own.startswith(start) for own in openings) else None
        if mark in text:
            return text.index(mark)
        return next((len(text) - n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), None)

    def parse(self, text: str, tools: Sequence[Tool]) -> Parsed:
        """Of a reply that followed the grammar, whole or cut short."""
        if self.variant is not None and text.lstrip().startswith(self.variant.opening):
            return self.variant.parse(text, tools)
        start = self.start_of_calls(text)
        if start is None or (self.trigger or self.opening) not in text:
            return Parsed(text, [])
        calls = list[Call]()
        position = _skip(self.opening, text, len(text) - len(text[start:].lstrip()))
        is_whole = False
        with suppress(ValueError, SyntaxError, RecursionError):  # where it was cut
            while position is not None:
                call, end = self._read_call(text, position, tools)
                position = None if self.between is None else _skip(self.between, text, end)
                is_whole = position is None and _skip(self.closing.rstrip(), text, end) is not None
                if position is not None or is_whole:
                    calls.append(call)
        return Parsed(text[:start].rstrip(), calls, is_whole)

    def _read_call(self, text: str, position: int, tools: Sequence[Tool]) -> tuple[Call, int]:
        """The call at `position`, and where it ends. A ValueError if it is not all there."""
        form = self.arguments
        if self.naming:
            arguments, position = json.JSONDecoder().raw_decode(text, position)
            tool = _named_at(text, position + len(self.naming), tools)
            return Call(tool["name"], arguments), position + len(self.naming + tool["name"])
        tool = _named_at(text, position, tools)
        position += len(tool["name"])
        if form.is_json:
            start = _skip(form.none.removesuffix("{}"), text, position)
            arguments, position = json.JSONDecoder().raw_decode(text, len(text) if start is None else start)
        else:
            arguments, position = form.read(text, position, normalised(parameters_of(tool), tool["name"]))
        return Call(tool["name"], arguments), position


def _skip(mark: str, text: str, position: int) -> int | None:
    """Where a format's `mark` ends, if it stands at `position`."""
    found = re.compile(re.escape(mark).replace(CALL_ID, ANY_CALL_ID)).match(text, position)
    return found.end() if found else None


def _named_at(text: str, position: int, tools: Sequence[Tool]) -> Tool:
    return max((tool for tool in tools if text.startswith(tool["name"], position)), key=lambda tool: len(tool["name"]))


def json_arguments(before: str, separators: tuple[str, str] = (", ", ": ")) -> Keywords:
    """Arguments as one JSON object, which follows the text `before`."""
    return Keywords.of_object('"', JSON_QUOTE, JSON, separators, before)


PYTHON_KEYWORDS = Keywords(
    first="(", assign="=", end="", between=", ", last="", none="(", quote=JSON_QUOTE, is_python=True, is_ordered=True
)
ONE_A_LINE = CallFormat(opening="[", between=")]\n[", closing=")]", arguments=PYTHON_KEYWORDS)
PYTHON_LIST = CallFormat(
    opening="[", between="), ", closing=")]", arguments=PYTHON_KEYWORDS._replace(quote=PYTHON_QUOTE, nesting=PYTHON)
)

# What `learn_format` has a template write.
FIRST = "zq0first"
SECOND = "zq0second"
KEYS = ("zq0a", "zq0b")
NUMBERS = dict(zip(KEYS, (7531, 8642), strict=True))
TEXT = "zq0text"


def learn_format(write: Callable[[list[Call]], str]) -> CallFormat | None:
    """The format in which `write`, such as a chat template, puts calls. None if what it writes cannot be read back.

    `write` gives "" for calls that it refuses.
    """
    with suppress(ValueError):  # from a split that finds no mark, or finds it twice
        found = _learn_one_call(write)
        calls = [Call(FIRST, NUMBERS), Call(SECOND, NUMBERS)]
        if SECOND in (both := write(calls)):
            rest = both.removeprefix(found.opening + found._write_call(calls[0]))
            found = replace(found, between=rest.removesuffix(found._write_call(calls[1]) + found.closing))
        if found.opening and _reads_back(found, write):
            return found
    return None


def _learn_one_call(write: Callable[[list[Call]], str]) -> CallFormat:
    written = write([Call(FIRST, NUMBERS)])
    for separators in ((", ", ": "), (",", ":")):
        before, as_json, behind = written.partition(json.dumps(NUMBERS, separators=separators))
        if as_json and FIRST in behind:
            naming, closing = behind.split(FIRST)
            return CallFormat(before, None, closing, json_arguments("", separators), naming)
        if as_json:
            opening, after_name = before.split(FIRST)
            return CallFormat(opening, None, behind, json_arguments(after_name, separators))
    opening, _ = written.split(FIRST)
    arguments, closing = _learn_keywords(lambda given: write([Call(FIRST, given)]).partition(FIRST)[2])
    return CallFormat(opening, None, closing, arguments)


def _learn_keywords(write: Callable[[dict[str, Any]], str]) -> tuple[Keywords, str]:
    """And the format's `closing`. `write` gives all that follows a call's name."""
    first, before_number, between, _, tail = re.split(f"{KEYS[0]}|7531|{KEYS[1]}|8642", write(NUMBERS))
    before_text, after_text = write({KEYS[0]: TEXT}).removeprefix(first + KEYS[0]).split(TEXT)
    assign = before_number[: shared_start(before_number, before_text)]
    quote = (before_text.removeprefix(assign), after_text.removesuffix(tail))
    shared = between[: shared_start(between, tail)]
    end = shared[: shared.rfind(">") + 1]
    bare = write({})
    closing = bare[len(bare) - shared_start(tail[len(end) :][::-1], bare[::-1]) :]
    if not any((*quote, end)):
        raise ValueError("nothing says where a string ends")
    nested = write({KEYS[0]: [TEXT, {KEYS[1]: 1}]})
    keywords = Keywords(
        first=first,
        assign=assign,
        end=end,
        between=between[len(end) :],
        last=tail[len(end) :].removesuffix(closing),
        none=bare.removesuffix(closing),
        quote=quote,
        is_python="True" in write({KEYS[0]: True}),
        nesting=JSON if f'"{KEYS[1]}"' in nested else PYTHON if f"'{KEYS[1]}'" in nested else BARE_KEYS,
        lead=before_number.removeprefix(assign),
        separators=(", ", ": ") if ", {" in nested else (",", ":"),
    )
    return keywords, closing


def _reads_back(form: CallFormat, write: Callable[[list[Call]], str]) -> bool:
    values = {"a": "<b> & c", "d": True, "e": ["f", 1.5, {"g": False}], "h": {"i": "j"}}
    calls = [Call(FIRST, values), Call(SECOND, {})]
    tools = [{"name": call.name, "parameters": {"type": "object"}} for call in calls]
    replies = [calls] if form.between else [calls[:1], calls[1:]]
    return all(form.parse(write(reply), tools) == Parsed("", reply) for reply in replies)
