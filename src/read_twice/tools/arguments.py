"""`Keywords` is a notation for a call's arguments. From it they are written, constrained and read."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from read_twice.support.checks import require
from read_twice.text.tool_definitions import Schema
from read_twice.tools.grammar import ANY_TEXT, Grammar, literal
from read_twice.tools.schemas import (
    PATTERN_TOKEN,
    UNSATISFIABLE,
    branches,
    obstacle_in,
    obstacle_in_grammar,
    report_loose,
    standalone,
    violation,
)

JSON_QUOTE = ('"', '"')
PYTHON_QUOTE = ("'", "'")
NO_QUOTE = ("", "")
# How lists and objects are written: as JSON, as Python prints them, or with bare keys and the notation's own quotes.
JSON = "json"
PYTHON = "python"
BARE_KEYS = "bare keys"
PYTHON_WORDS = {"True": True, "False": False, "None": None}
MOST_UNORDERED = 64  # parameters, for each of which a rule of llguidance's keeps a bit
OTHER_KEY = r"[\w.-]+"  # of an argument that the schema allows without naming it
PYTHON_STRING = r"""/'([^'\\\n\r\x00]|\\[\\'"nrt]|\\x[0-9a-f]{2})*'/"""
ONLY_IN_JSON = ("patternProperties", "minProperties", "maxProperties", "enum")  # keywords of an object as a whole

DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{CLOCK})"
HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?)*"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
FORMATS = {  # those that llguidance knows, which it enforces only inside JSON's quotes
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "duration": rf"P(\d+W|{SPAN}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({SPAN})?)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{HOST}",
    "hostname": HOST,
    "ipv4": rf"({OCTET}\.){{3}}{OCTET}",
    "ipv6": r"[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})*",
}


class Keywords(NamedTuple):
    """Arguments that are written one by one: `first` KEY `assign` VALUE `end` (`between` KEY ...) `last`, or `none`.

    Attributes:
        quote: what stands before and after a string. Only between JSON's and Python's quotes is it escaped.
        is_python: whether true is written as True. Outside JSON, either is read.
        nesting: how lists and objects are written.
        lead: what stands before any value but a string.
        separators: between the items of a list or an object, and after a key.
        is_ordered: whether the arguments come in the schema's order, or in any.
    """

    first: str
    assign: str
    end: str
    between: str
    last: str
    none: str
    quote: tuple[str, str]
    is_python: bool
    nesting: str = JSON
    lead: str = ""
    separators: tuple[str, str] = (", ", ": ")
    is_ordered: bool = False

    @classmethod
    def of_object(
        cls, key_quote: str, quote: tuple[str, str], nesting: str, separators: tuple[str, str], before: str = ""
    ) -> "Keywords":
        """Those of an object in braces, which follows the text `before`."""
        return cls(
            first=f"{before}{{{key_quote}",
            assign=key_quote + separators[1],
            end="",
            between=separators[0] + key_quote,
            last="}",
            none=f"{before}{{}}",
            quote=quote,
            is_python=nesting == PYTHON,
            nesting=nesting,
            separators=separators,
        )

    @property
    def is_json(self) -> bool:
        return self.first.endswith('{"')

    @property
    def inner(self) -> "Keywords":
        """The notation inside a list or an object."""
        key_quote = {JSON: '"', PYTHON: "'", BARE_KEYS: ""}[self.nesting]
        quote = (key_quote, key_quote) if key_quote else self.quote
        return Keywords.of_object(key_quote, quote, self.nesting, self.separators)

    def write(self, arguments: dict[str, Any]) -> str:
        items = [f"{self.key(key)}{self.assign}{self.value(value)}{self.end}" for key, value in arguments.items()]
        return self.first + self.between.join(items) + self.last if items else self.none

    def key(self, name: str) -> str:
        return literal(name)[1:-1] if self.is_json else name

    def value(self, value: Any) -> str:
        if isinstance(value, str):
            escape = {JSON_QUOTE: literal, PYTHON_QUOTE: repr}.get(self.quote)
            return escape(value) if escape else value.join(self.quote)
        if isinstance(value, dict):
            return self.lead + self.inner.write(value)
        if isinstance(value, list):
            return f"{self.lead}[{self.separators[0].join(map(self.inner.value, value))}]"
        is_word = isinstance(value, bool) or (value is None and self.quote != JSON_QUOTE)
        is_printed = self.nesting == PYTHON or (self.is_python and is_word)
        return self.lead + (repr(value) if is_printed else json.dumps(value, separators=self.separators))

    def read(self, text: str, position: int, schema: Schema) -> tuple[dict[str, Any], int]:
        """The arguments from `position` on, and where they end. A ValueError if they are not all there."""
        definitions = schema.get("$defs", {})
        objects = branches(schema, definitions)
        named = [key for own in objects for key in (*own.get("properties", ()), *own.get("required", ()))]
        arguments = {}
        lead = self.first
        while text.startswith(lead, position) and (key := self._key_at(text, position + len(lead), named)):
            parts = [own.get("properties", {}).get(key, own.get("additionalProperties", True)) for own in objects]
            start = position + len(lead + key + self.assign)
            arguments[key], position = self._read_value(text, start, standalone({"anyOf": parts}, definitions))
            lead = self.between
        return arguments, _after(self.last if arguments else self.none, text, position)

    def _key_at(self, text: str, position: int, named: list[str]) -> str | None:
        other = re.compile(OTHER_KEY).match(text, position)
        keys = [*named, other[0]] if other else named
        return next((key for key in keys if text.startswith(key + self.assign, position)), None)

    def _read_value(self, text: str, position: int, parameter: Schema) -> tuple[Any, int]:
        """Without quotes, only the schema tells a string from any other value that is spelled alike."""
        opening, closing = self.quote
        if self.quote == NO_QUOTE:
            with suppress(ValueError, SyntaxError):
                value, end = self._read_literal(text, position)
                if not isinstance(value, str) and not violation(value, parameter):
                    return value, _after(self.end, text, end)
        if self.quote not in (JSON_QUOTE, PYTHON_QUOTE) and text.startswith(opening, position):
            start = position + len(opening)
            stop = text.index(closing + self.end, start)
            return text[start:stop], stop + len(closing + self.end)
        value, end = self._read_literal(text, _after(self.lead, text, position))
        return value, _after(self.end, text, end)

    def _read_literal(self, text: str, position: int) -> tuple[Any, int]:
        """One value, which is translated into JSON token by token, and where it ends."""
        kinds = [r"""(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", r"[\w.+-]+|[\[\]{},: ]"]
        if self.nesting == BARE_KEYS:
            opening, closing = map(re.escape, self.quote)
            kinds[:0] = [f"{opening}(?P<bare>.*?){closing}", r"(?<=[{,])(?P<key>[^:,<{}\[\]]+)(?=:)"]
        tokens = re.compile("|".join(kinds), re.DOTALL)
        pieces = []
        depth = 0
        while token := tokens.match(text, position):
            if token.lastgroup == "quoted":
                pieces.append(json.dumps(_unquoted(token[0])))
            elif token.lastgroup:
                pieces.append(json.dumps(token[token.lastgroup]))
            else:
                pieces.append(json.dumps(PYTHON_WORDS[token[0]]) if token[0] in PYTHON_WORDS else token[0])
                depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            position = token.end()
            if depth <= 0:
                return json.loads("".join(pieces)), position
        raise ValueError("the value is not finished")


def _after(mark: str, text: str, position: int) -> int:
    require(text.startswith(mark, position), "the arguments are not finished")
    return position + len(mark)


def _unquoted(quoted: str) -> str:
    return json.loads(quoted) if quoted.startswith('"') else ast.literal_eval(quoted)


class ArgumentRules:
    """Adds the rules for the arguments of one tool to a grammar. `schema` is what `enforceable` gave.

    A method that returns None has found that no value is valid.
    """

    def __init__(self, grammar: Grammar, schema: Schema, owner: str, is_strict: bool) -> None:
        self.grammar = grammar
        self.schema = schema
        self.definitions = schema.get("$defs", {})
        self.owner = owner
        self.is_strict = is_strict
        self._values: dict[tuple[Keywords, str], str | None] = {}

    def call(self, form: Keywords, name: str, after: Callable[[str], str]) -> str:
        """The `name`, the arguments, and what `after` makes of the text that ends them."""
        objects = branches(self.schema, self.definitions)
        is_plain = all(own.get("additionalProperties") is False and not own.keys() & ONLY_IN_JSON for own in objects)
        if form.is_json and not (is_plain and len(objects) == 1):
            before = self.grammar.marks(name + form.none.removesuffix("{}"))
            return f"{before} {self.grammar.json(self.schema, form.separators)} {after('')}"
        found = _either([self._members(form, own, "", name, after) for own in objects])
        if found is None:
            raise ValueError(f"No arguments are valid for {self.owner}. Mend its schema.")
        return found

    def _members(
        self, form: Keywords, schema: Schema, field: str, name: str, after: Callable[[str], str]
    ) -> str | None:
        for keyword in filter(schema.__contains__, ONLY_IN_JSON):
            report_loose(self.owner, field, keyword, "this model writes its keys one by one", self.is_strict)
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        required = list(dict.fromkeys(schema.get("required", ())))
        parameters = dict(schema.get("properties", {}))
        parameters |= {key: others for key in required if key not in parameters}
        values = {key: self._value(form, part, f"{field}.{key}".removeprefix(".")) for key, part in parameters.items()}
        if not all(values[key] for key in required):
            return None

        def member(key: str, value: str | None) -> tuple[str, str]:
            """As the first, and as a later one. `key` is a terminal."""
            first, later = (self.grammar.around(lead, key, form.assign) for lead in (name + form.first, form.between))
            return f"{first} {value}", f"{later} {value}"

        members = {key: member(literal(form.key(key)), value) for key, value in values.items() if value}
        unnamed = None
        if other_value := self._value(form, others, f"{field}[]"):
            named = "".join(f" & ~{literal(key)}" for key in parameters)
            unnamed = member(_regex(OTHER_KEY) + named, other_value)
        is_ordered = form.is_ordered or not 0 < len(members) <= MOST_UNORDERED
        arrange = self._in_order if is_ordered else self._in_any_order
        return arrange(members, required, unnamed, after(name + form.none), after(form.last))

    def _in_order(
        self,
        members: dict[str, tuple[str, str]],
        required: list[str],
        unnamed: tuple[str, str] | None,
        empty: str,
        ending: str,
    ) -> str:
        """From the last member back: what may follow once one has been written, and once none has."""
        later = self.grammar.rule(f"({unnamed[1]})* {ending}") if unnamed else ending
        from_start = self.grammar.rule(f"{unnamed[0]} {later} | {empty}") if unnamed else empty
        for key, (as_first, as_later) in reversed(members.items()):
            is_optional = key not in required
            from_start = self.grammar.rule(f"{as_first} {later}" + (f" | {from_start}" if is_optional else ""))
            later = self.grammar.rule(f"{as_later} {later}" + (f" | {later}" if is_optional else ""))
        return from_start

    def _in_any_order(
        self,
        members: dict[str, tuple[str, str]],
        required: list[str],
        unnamed: tuple[str, str] | None,
        empty: str,
        ending: str,
    ) -> str:
        """The rule for the rest has a bit for each member that was written, those of the required ones lowest."""
        rest = self.grammar.rule("", "::_")
        starts = [] if required else [empty]
        steps = [self.grammar.rule(ending) + (f" %if is_ones([0:{len(required)}])" if required else "")]
        for bit, key in enumerate(dict.fromkeys([*required, *members])):
            as_first, as_later = members[key]
            starts.append(f"{as_first} {rest}::{1 << bit:#x}")
            steps.append(f"{as_later} {rest}::set_bit({bit}) %if bit_clear({bit})")
        if unnamed:
            starts.append(f"{unnamed[0]} {rest}::0x0")
            steps.append(f"{unnamed[1]} {rest}::_")
        self.grammar.define(rest, " | ".join(steps))
        return self.grammar.rule(" | ".join(starts))

    def _value(self, form: Keywords, part: Any, field: str) -> str | None:
        """A value, and the `end` after it. Its rule is named first, since its parts may refer to it."""
        key = (form, json.dumps(part))
        if key not in self._values and (kinds := branches(part, self.definitions)):
            name = self._values[key] = self.grammar.rule("")
            body = _either(self._spellings(form, part, kinds, field))
            self.grammar.define(name, body or '""')
            self._values[key] = name if body else None
        return self._values.get(key)

    def _spellings(self, form: Keywords, part: Any, kinds: list[Schema], field: str) -> list[str | None]:
        grammar = self.grammar
        if form.quote == NO_QUOTE and {"type": "string"} in kinds:  # which spells every other value too
            return [grammar.until(form.end)]

        def ended(value: str | None) -> str | None:
            return value and f"{grammar.marks(form.lead)} {value} {grammar.marks(form.end)}"

        words = [word for word, value in PYTHON_WORDS.items() if any(_allows_word(kind, value) for kind in kinds)]
        found: list[str | None] = [] if form.is_json else [grammar.marks(form.lead + word + form.end) for word in words]
        if form.quote == JSON_QUOTE and form.nesting == JSON:
            return [*found, ended(self._json(form, part))]
        for kind in kinds:
            is_string = kind["type"] == "string"
            is_nested = kind["type"] in ("array", "object")
            if is_string and form.quote != JSON_QUOTE:
                found.append(self._string(form, kind, field))
            if is_nested and form.nesting != JSON:
                found.append(ended(self._nested(form.inner, kind, field)))
            takes_json = form.quote in (JSON_QUOTE, PYTHON_QUOTE) if is_string else form.nesting != BARE_KEYS
            if takes_json or not (is_string or is_nested):
                found.append(ended(self._json(form, kind)))
        return found

    def _json(self, form: Keywords, part: Any) -> str | None:
        schema = standalone(part, self.definitions)
        obstacle = obstacle_in(schema)
        is_usable = obstacle is None or UNSATISFIABLE in obstacle
        require(is_usable, f"The schema of {self.owner} cannot be followed in this model's notation ({obstacle}).")
        return None if obstacle else self.grammar.json(schema, form.separators)

    def _nested(self, form: Keywords, schema: Schema, field: str) -> str | None:
        if "enum" in schema:
            return _either([self.grammar.marks(form.value(value)) for value in schema["enum"]])
        if schema["type"] == "object":
            return self._members(form, schema, field, "", self.grammar.marks)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        comma = literal(form.separators[0])
        item = self._value(form, schema.get("items", True), f"{field}[]")
        leading = [self._value(form, part, f"{field}[]") for part in schema.get("prefixItems", ())]
        leading = (leading or [item])[:most]
        rest = ""
        if item and (most is None or most > len(leading)):
            rest = f"({comma} {item}){{{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}}}"
        elif least > len(leading):
            return None
        for index, value in reversed(list(enumerate(leading))):
            if value is None and index < least:
                return None
            written = f"{comma if index else ''} {value} {rest}"
            rest = "" if value is None else written if index < least else f"({written})?"
        return f'"[" {rest} "]"'

    def _string(self, form: Keywords, schema: Schema, field: str) -> str | None:
        """In other quotes than JSON's, or none."""
        opening = form.quote[0]
        closing = form.quote[1] + form.end
        is_escaped = form.quote == PYTHON_QUOTE
        if "enum" in schema:
            texts = [text for text in schema["enum"] if not violation(text, schema)]
            if is_escaped:
                texts = [repr(f'"{text}')[2:-1] for text in texts]  # the double quote makes Python use single ones
            return self.grammar.around(opening, " | ".join(map(literal, texts)), closing) if texts else None
        if obstacle_in(schema):
            return None
        limits = self._limits(schema, field)
        if not limits and is_escaped:
            return f"{PYTHON_STRING} {self.grammar.marks(form.end)}"
        if not limits:
            return f"{self.grammar.marks(opening)} {self.grammar.until(closing)}"
        if is_escaped:
            limits.append(r"/[^'\\\n\r\x00]*/")
        elif not self.grammar.lexicon.has_special(closing):
            limits.append(f"~({ANY_TEXT} {literal(closing)} {ANY_TEXT})")
        return self.grammar.around(opening, " & ".join(limits), closing)

    def _limits(self, schema: Schema, field: str) -> list[str]:
        """A regular expression for each keyword that constrains a string."""
        limits = []
        if schema.keys() & {"minLength", "maxLength"}:
            limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        asked = {"format": FORMATS.get(schema["format"], "")} if "format" in schema else {}
        asked |= {"pattern": _as_whole_match(schema["pattern"])} if "pattern" in schema else {}
        for keyword, pattern in asked.items():
            if obstacle := obstacle_in_grammar(f"start: {_regex(pattern)}") if pattern else "it is not known":
                report_loose(self.owner, field, keyword, obstacle)
            else:
                limits.append(_regex(pattern))
        return limits


def _either(options: list[str | None]) -> str | None:
    return f"({' | '.join(filter(None, options))})" if any(options) else None


def _allows_word(kind: Schema, value: bool | None) -> bool:
    return kind["type"] == ("null" if value is None else "boolean") and value in kind.get("enum", [value])


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern is searched for, and a grammar's must match all of the text."""
    choices: list[list[str]] = [[]]
    depth = 0
    for token in PATTERN_TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and depth == 0:
            choices.append([])
        else:
            choices[-1].append(token)
    padded = []
    for tokens in choices:
        start = "" if tokens[:1] == ["^"] and tokens.pop(0) else "(?s:.*)"
        end = "" if tokens[-1:] == ["$"] and tokens.pop() else "(?s:.*)"
        padded.append(f"{start}(?:{''.join(tokens)}){end}")
    return "|".join(padded)
