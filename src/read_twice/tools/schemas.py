"""JSON Schemas in one spelling: how much of one a grammar can enforce, and whether a value is valid under all of it."""

import functools
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import unquote

import regex

from read_twice.support.checks import require
from read_twice.text.tool_definitions import JSON_TYPES, SCHEMA_TYPES, Schema, Tool, type_name

MAX_SCHEMA = 2**20  # characters
MAX_REFERRED = 1000  # parts of a schema that others refer to
MAX_BRANCHES = 1024  # kinds of value that one field may take
MAX_COMBINED = 64  # unions and references inside one another, in one field
MAX_COMPILED = 2**23  # characters that are compiled in all, in the search for what cannot be enforced
MAX_DIVISOR = 10_000  # of the digits of `multipleOf`, since the grammar needs a state for each remainder
PATTERN_SECONDS = 1.0  # for matching one value

ONE_SCHEMA = (
    "items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip
LISTED_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
COUNTS = tuple(f"{end}{what}" for what in ("Length", "Items", "Properties", "Contains") for end in ("min", "max"))
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Every keyword that constrains a value, and what it must hold. All others are notes.
KEYWORDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(ONE_SCHEMA, (Mapping | bool, "a schema")),
    **dict.fromkeys((*LISTED_SCHEMAS, "enum", "required"), (list | tuple, "a list")),
    **dict.fromkeys((*NAMED_SCHEMAS, "dependentRequired"), (Mapping, "an object")),
    **dict.fromkeys(COUNTS, (int, "a whole number")),
    **dict.fromkeys(BOUNDS, (int | float, "a number")),
    **dict.fromkeys(("$ref", "pattern", "format"), (str, "text")),
    "type": (str | list | tuple, "a name or a list of names"),
    "uniqueItems": (bool, "true or false"),
    "const": (object, "a value"),
}
NEVER_ENFORCED = (
    "uniqueItems", "not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames",
    "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
MOSTLY_ENFORCED = ("pattern", "format", "oneOf", "allOf", "patternProperties", *COUNTS, *BOUNDS)
ALLOWED_IF_STRICT = ("pattern", "format")  # which schema libraries write unasked, for an e-mail address or a path
CHECKED_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")
PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
REFERENCE = re.compile(r'"\$ref": "#/\$defs/(d\d+)"')
UNSATISFIABLE = "Unsatisfiable"  # as llguidance says it


class Rule(NamedTuple):
    """One `keyword` of the `node` of a schema that describes `field`."""

    field: str
    node: Schema
    keyword: str


def parameters_of(tool: Tool) -> Schema:
    """The schema of a call's arguments. A tool that lists no parameters takes none."""
    given = tool.get("parameters") or {}
    takes_none = not given or (given.get("properties") == {} and not given.keys() & {*COMBINERS, "required"})
    schema = {"type": "object"} | ({"additionalProperties": False} if takes_none else {}) | given
    require(type_name(schema["type"]) == "dict", f"The `parameters` of {tool['name']} must describe an object.")
    return schema


def normalised(schema: Any, owner: str) -> Schema:
    """The schema in the words of draft 2020-12, without notes, and with all that it refers to under `$defs`.

    One that is malformed is refused. `owner` names it in errors.
    """
    return _Normaliser(schema, owner, closes_objects=False).schema


class _Normaliser:
    """With `closes_objects`, an object that lists its keys may have no others.

    Attributes:
        schema: the result.
        rules: each keyword in it.
        unusable: the keywords that were left out because they make no sense, each with the reason.
    """

    def __init__(self, root: Any, owner: str, closes_objects: bool) -> None:
        require(isinstance(root, Mapping), f"The schema of {owner} must be an object.")
        is_short = len(json.dumps(root, default=str)) <= MAX_SCHEMA
        require(is_short, f"The schema of {owner} may have at most {MAX_SCHEMA:,} characters. Shorten it.")
        self.root = root
        self.owner = owner
        self.closes_objects = closes_objects
        self.rules: list[Rule] = []
        self.unusable: list[tuple[Rule, str]] = []
        self._names: dict[tuple[str, bool], str] = {}
        self._waiting: list[tuple[str, Any, str, bool]] = []
        top = self._node(root, "", True)
        self.schema: Schema = {"enum": []} if top is False else top
        definitions = {}
        while self._waiting:
            name, target, field, is_whole = self._waiting.pop()
            definitions[name] = self._node(target, field, is_whole)
        if definitions:
            self.schema["$defs"] = definitions

    def _node(self, given: Any, field: str, is_whole: bool) -> Any:
        """`is_whole` is false where other schemas say more about the same value."""
        if isinstance(given, bool):
            return given
        place = _place(self.owner, field)
        require(isinstance(given, Mapping), f"The schema of {place} must be an object, not {given!r:.40}.")
        node = _in_todays_words(given, is_root=not field)
        for keyword, value in node.items():
            kind, name = KEYWORDS[keyword]
            require(isinstance(value, kind), f"The `{keyword}` of {place} must be {name}, not {value!r:.40}.")
        lists_names = all(isinstance(name, str) for name in node.get("required", ()))
        require(lists_names, f"The `required` of {place} must list the names of properties.")
        require(node.get("multipleOf", 1) > 0, f"The `multipleOf` of {place} must be above 0.")
        if node.get("not") in ({}, True):
            return False
        self._read_type(node, field)
        if given.get("nullable") is True:
            _allow_null(node)
        self._read_inner(node, field, is_whole)
        is_extended = node.keys() & {*COMBINERS, "patternProperties", "minProperties", "additionalProperties"}
        if self.closes_objects and is_whole and node.get("properties") and not is_extended:
            node["properties"] |= {name: True for name in node.get("required", ()) if name not in node["properties"]}
            node["additionalProperties"] = False
        self.rules += [Rule(field, node, keyword) for keyword in node]
        return node

    def _read_type(self, node: Schema, field: str) -> None:
        """Data sets have other names for types, and some give an `enum` that their type rules out."""
        if "type" not in node:
            return
        given = [node["type"]] if isinstance(node["type"], str) else node["type"]
        names = [name if name in JSON_TYPES else SCHEMA_TYPES.get(type_name(name), type_name(name)) for name in given]
        if not names or not set(names) <= set(JSON_TYPES):
            self.unusable.append((Rule(field, node, "type"), f"JSON has no type {node.pop('type')!r:.40}"))
            return
        node["type"] = names[0] if len(names) == 1 else list(dict.fromkeys(names))
        if "string" not in names:
            node.pop("format", None)  # such as OpenAPI's "int32"
        if "enum" in node and not any(_has_type(value, name) for value in node["enum"] for name in names):
            self.unusable.append((Rule(field, node, "enum"), "none of its values has the field's type"))
            del node["enum"]

    def _read_inner(self, node: Schema, field: str, is_whole: bool) -> None:
        sources = node.keys() & {*COMBINERS, "properties", "required"}
        is_alone = is_whole and len(sources) == 1 and len(node.get("allOf", ())) <= 1
        for keyword, value in node.items():
            if keyword == "$ref":
                node[keyword] = f"#/$defs/{self._name_of(value, field, is_alone)}"
            elif keyword in COMBINERS:
                node[keyword] = [self._node(item, field, is_alone) for item in value]
            elif keyword == "prefixItems":
                node[keyword] = [self._node(item, f"{field}[{n}]", is_whole) for n, item in enumerate(value)]
            elif keyword in NAMED_SCHEMAS:
                named = {name: item for name, item in value.items() if item is not None}
                node[keyword] = {
                    name: self._node(item, f"{field}.{name}".removeprefix("."), is_whole or keyword == "properties")
                    for name, item in named.items()
                }
            elif keyword in ONE_SCHEMA:
                node[keyword] = self._node(value, f"{field}[]", is_whole)

    def _name_of(self, reference: str, field: str, is_whole: bool) -> str:
        key = (reference, is_whole)
        if key not in self._names:
            is_few = len(self._names) < MAX_REFERRED
            require(is_few, f"The schema of {self.owner} refers to more than {MAX_REFERRED:,} parts. Simplify it.")
            self._names[key] = f"d{len(self._names)}"
            target = referred_part(self.root, reference)
            require(
                target is not None,
                f"The `$ref` of {_place(self.owner, field)}, {reference:.80}, is no part of that schema. Put it there.",
            )
            self._waiting.append((self._names[key], target, field, is_whole))
        return self._names[key]


def _place(owner: str, field: str) -> str:
    return f"`{field:.200}` in {owner}" if field else owner


def _in_todays_words(given: Mapping[str, Any], is_root: bool) -> Schema:
    """The keywords that constrain, with those of earlier drafts translated, and without those that ask nothing."""
    node = {key: value for key, value in given.items() if key in KEYWORDS and (value is not None or key == "const")}
    if isinstance(node.get("items"), list | tuple):
        node["prefixItems"] = node["items"]
        node["items"] = given.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool) and not is_root and "properties" not in node:
        del node["required"]  # a note, beside the list of the object around it
    for name, needed in given["dependencies"].items() if isinstance(given.get("dependencies"), Mapping) else ():
        keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
        node[keyword] = {**node.get(keyword, {}), name: needed}
    idle: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
    return {key: value for key, value in node.items() if value not in idle.get(key, ())}


def _allow_null(node: Schema) -> None:
    if "type" in node:
        node["type"] = list(dict.fromkeys([*_types_of(node), "null"]))
    if "enum" in node:
        node["enum"] = [*node["enum"], None]


def _types_of(node: Schema) -> list[str]:
    types = node.get("type", [name for name in JSON_TYPES if name != "integer"])
    return [types] if isinstance(types, str) else types


def _has_type(value: Any, name: str) -> bool:
    return _validator().TYPE_CHECKER.is_type(value, name)


def referred_part(root: Mapping[str, Any], reference: str) -> Any:
    """The part of `root` that a `$ref` points to or names, or None. Nothing is ever fetched."""
    address, _, fragment = unquote(reference).partition("#")
    found: Any = _named(root, "$id", address) if address else root
    if fragment and not fragment.startswith("/"):
        return _named(found, "$anchor", fragment) or _named(found, "$id", f"#{fragment}")
    for step in fragment.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def _named(value: Any, keyword: str, name: str) -> Any:
    if isinstance(value, Mapping) and value.get(keyword) == name:
        return value
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return next(filter(None, (_named(item, keyword, name) for item in inner)), None)


def standalone(part: Any, definitions: Mapping[str, Any]) -> Schema:
    """A part of a normalised schema, with the definitions that it needs."""
    needed: dict[str, Any] = {}
    waiting = [part]
    while waiting:
        for name in REFERENCE.findall(json.dumps(waiting.pop())):
            if name in definitions and name not in needed:
                needed[name] = definitions[name]
                waiting.append(needed[name])
    return (part if isinstance(part, dict) else {"allOf": [part]}) | ({"$defs": needed} if needed else {})


def branches(part: Any, definitions: Mapping[str, Any]) -> list[Schema]:
    """A part of a normalised schema as a union of schemas that have one `type` each, and no unions or references."""
    known: dict[str, list[Schema]] = {}

    def expanded(node: Any, depth: int) -> list[Schema]:
        require(depth <= MAX_COMBINED, f"A field has unions or references over {MAX_COMBINED} deep. Flatten them.")
        if isinstance(node, bool):
            return _by_type({}) if node else []
        factors = [expanded(item, depth + 1) for item in node.get("allOf", ())]
        for members in (node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node):
            factors.append([branch for item in members for branch in expanded(item, depth + 1)])
        if name := node.get("$ref", "").rpartition("/")[2]:
            if name not in known:
                known[name] = []  # a way back to itself adds no kind of value
                known[name] = expanded(definitions[name], depth + 1)
            factors.append(known[name])
        found = _by_type({key: value for key, value in node.items() if key not in (*COMBINERS, "$defs")})
        for factor in factors:
            merged = filter(None, itertools.starmap(_merged, itertools.product(found, factor)))
            found = list(itertools.islice(merged, MAX_BRANCHES + 1))
            require(len(found) <= MAX_BRANCHES, f"A field takes over {MAX_BRANCHES:,} kinds of value. Simplify it.")
        return found

    return expanded(part, 0)


def _by_type(node: Schema) -> list[Schema]:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    found = [node | {"type": name} for name in _types_of(node)]
    if "enum" not in node:
        return found
    narrowed = [own | {"enum": [value for value in own["enum"] if _has_type(value, own["type"])]} for own in found]
    return [own for own in narrowed if own["enum"]]


def _merged(first: Schema, second: Schema) -> Schema | None:
    """What both allow, or None if that is nothing. Of two patterns or formats, only the second is kept."""
    types = {first["type"], second["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    merged = first | second | {"type": min(types)}
    for keyword in first.keys() & second.keys():
        one = first[keyword]
        other = second[keyword]
        if keyword == "properties":
            merged[keyword] = one | other | {key: {"allOf": [one[key], other[key]]} for key in one if key in other}
        elif keyword in ("items", "additionalProperties"):
            merged[keyword] = {"allOf": [one, other]}
        elif keyword == "required":
            merged[keyword] = list(dict.fromkeys([*one, *other]))
        elif keyword == "enum":
            merged[keyword] = [value for value in one if value in other]
        elif "min" in keyword.lower():
            merged[keyword] = max(one, other)
        elif "max" in keyword.lower():
            merged[keyword] = min(one, other)
    return None if merged.get("enum") == [] else merged


# What a grammar can enforce


def enforceable(schema: Any, owner: str, is_strict: bool = False, warns: bool = True) -> Schema:
    """What a grammar is made from: the schema without each keyword that llguidance cannot enforce.

    Each of those gets a warning, or with `is_strict` is refused. A schema that no value satisfies is refused.
    """
    read = _Normaliser(schema, owner, closes_objects=True)
    _require_an_end(read.schema, owner)
    loosened = list(read.unusable)
    simplified = []
    for rule in read.rules:
        value = rule.node[rule.keyword]
        if rule.keyword in NEVER_ENFORCED:
            loosened.append((rule, "no grammar can say that"))
        elif rule.keyword == "multipleOf" and Fraction(str(value)).numerator > MAX_DIVISOR:
            loosened.append((rule, "it has too many digits"))
        elif rule.keyword == "pattern" and (simpler := _without_lookarounds(value)) != value:
            rule.node["pattern"] = simpler
            simplified.append((rule, "it looks ahead or behind, and only the rest of it is"))
    loosened += _obstacles(read, [rule for rule, _ in loosened])
    for rule, reason in (*simplified, *loosened):
        report_loose(owner, rule.field, rule.keyword, reason, is_strict, warns)
    return _without(read.schema, [rule for rule, _ in loosened])


def report_loose(
    owner: str, field: str, keyword: str, reason: str, is_strict: bool = False, warns: bool = True
) -> None:
    message = f"The `{keyword}` of {_place(owner, field)} cannot be enforced ({reason})."
    require(not is_strict or keyword in ALLOWED_IF_STRICT, f"{message} Change that, or set `strict` to false.")
    if warns:
        warnings.warn(f"{message} A reply that turns out invalid is an error.", stacklevel=2)


def _obstacles(read: _Normaliser, dropped: Sequence[Rule]) -> list[tuple[Rule, str]]:
    """The fewest other keywords that must go before the schema compiles, found by halving."""
    is_dropped = {(id(rule.node), rule.keyword) for rule in dropped}
    suspects = [r for r in read.rules if r.keyword in MOSTLY_ENFORCED and (id(r.node), r.keyword) not in is_dropped]
    found: list[tuple[Rule, str]] = []
    compiled = 0

    def obstacle_with(end: int) -> str | None:
        """With the suspects up to `end` in force, except those that were found."""
        nonlocal compiled
        schema = _without(read.schema, [*dropped, *(rule for rule, _ in found), *suspects[end:]])
        compiled += len(json.dumps(schema))
        require(compiled <= MAX_COMPILED, f"Too much of the schema of {read.owner} cannot be enforced. Simplify it.")
        return obstacle_in(schema)

    start = 0
    while reason := obstacle_with(len(suspects)):
        if not found and (basic := obstacle_with(0)):
            field = _first_impossible_field(_without(read.schema, [*dropped, *suspects]))
            raise ValueError(f"The schema of {_place(read.owner, field)} cannot be followed ({basic}). Mend it.")
        end = len(suspects)
        while end - start > 1:
            middle = (start + end) // 2
            if earlier := obstacle_with(middle):
                reason = earlier
                end = middle
            else:
                start = middle
        place = _place(read.owner, suspects[start].field)
        require(UNSATISFIABLE not in reason, f"No value is valid for {place} ({reason}). Mend its schema.")
        found.append((suspects[start], reason))
        start = end
    return found


def _first_impossible_field(schema: Schema) -> str:
    fields = schema.get("properties", {}).items()
    return next((name for name, part in fields if obstacle_in(standalone(part, schema.get("$defs", {})))), "")


def _without(schema: Schema, rules: Sequence[Rule]) -> Schema:
    """A copy. In place of `oneOf` it has `anyOf`, and without `patternProperties` it allows other keys."""
    dropped = {(id(rule.node), rule.keyword) for rule in rules}
    dropped |= {(node, "additionalProperties") for node, keyword in dropped if keyword == "patternProperties"}

    def copied(value: Any) -> Any:
        if not isinstance(value, dict):
            return [copied(item) for item in value] if isinstance(value, list) else value
        kept = {key: copied(item) for key, item in value.items() if (id(value), key) not in dropped}
        return {"anyOf": copied(value["oneOf"])} | kept if (id(value), "oneOf") in dropped else kept

    return copied(schema)


def obstacle_in(schema: Schema) -> str | None:
    """Why llguidance cannot compile a schema, if it cannot."""
    return obstacle_in_grammar(f"start: %json {json.dumps(schema)}")


def obstacle_in_grammar(grammar: str) -> str | None:
    from llguidance import LLMatcher

    is_error, remarks = LLMatcher.validate_grammar_with_warnings(grammar)
    return " ".join(remarks[0].split("\n")[0].split(": ", 1)[-1].split())[:200] if is_error else None


def _without_lookarounds(pattern: str) -> str:
    kept = []
    depth = 0  # inside a lookaround
    for token in PATTERN_TOKEN.findall(pattern):
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        else:
            kept.append(token)
    return "".join(kept)


def _require_an_end(schema: Schema, owner: str) -> None:
    """Refuses a schema each of whose values must hold another of its kind."""
    finite: set[str] = set()

    def endless_field(node: Any) -> str | None:
        if isinstance(node, bool):
            return None
        if "$ref" in node and node["$ref"].rpartition("/")[2] not in finite:
            return ""
        parts = [("", item) for item in node.get("allOf", ())]
        if node.get("type") == "object":
            parts += [(name, node.get("properties", {}).get(name, True)) for name in node.get("required", ())]
        if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
            parts.append(("", node.get("items", True)))
        for members in (node[keyword] for keyword in ("anyOf", "oneOf") if node.get(keyword)):
            if all(endless_field(item) is not None for item in members):
                return ""
        return next((name for name, item in parts if endless_field(item) is not None), None)

    definitions = schema.get("$defs", {})
    while ended := {name for name, item in definitions.items() if name not in finite and endless_field(item) is None}:
        finite |= ended
    field = endless_field(schema)
    require(
        field is None, f"No value of {_place(owner, field or '')} ends, as it must hold itself. Make that optional."
    )


# Checking a value


def violation(value: Any, schema: Schema) -> str | None:
    """What makes the value invalid under a normalised schema, if anything does."""
    from jsonschema import FormatChecker
    from jsonschema.exceptions import best_match

    if not all(math.isfinite(leaf) for leaf in leaves(value) if isinstance(leaf, float)):
        return "a number is too large"
    try:
        error = best_match(_validator()(schema, format_checker=FormatChecker(CHECKED_FORMATS)).iter_errors(value))
    except (RecursionError, TimeoutError, TypeError, re.error) as failure:
        return f"it could not be checked: {failure}"
    if error is None:
        return None
    field = error.json_path.removeprefix("$").removeprefix(".")
    return f"`{field}`: {error.message:.200}" if field else f"{error.message:.200}"


def leaves(value: Any) -> Iterator[Any]:
    """All that a value holds, except lists and objects."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


@functools.cache
def _validator() -> Any:
    """jsonschema's, except that it divides exactly, and that a pattern may name classes of Unicode and cannot hang."""
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(validator: Any, wanted: str, value: Any, schema: Schema) -> Iterator[Exception]:
        with suppress(regex.error):  # no value can be held to a pattern that is none
            compiled = regex.compile(wanted, cache_pattern=False)
            if isinstance(value, str) and not compiled.search(value, timeout=PATTERN_SECONDS):
                yield ValidationError(f"{value!r} does not match {wanted!r}")

    def multiple(validator: Any, divisor: float, value: Any, schema: Schema) -> Iterator[Exception]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
            yield ValidationError(f"{value} is no multiple of {divisor}")

    return validators.extend(Draft202012Validator, {"pattern": pattern, "multipleOf": multiple})
