"""Invents records: fields with new names, written with colons, with equals signs, as JSON or as YAML."""

from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from read_twice.studies.records.lexicon import NAME_STYLES, Lexicon, spelled

NOTATIONS = {"colon": 4, "equals": 2, "json": 2, "yaml": 1}  # with their weights
LOOK_ALIKE_SHARE = 0.2  # of the names are an earlier one with a word added, dropped or changed
MAX_ANSWER = 40  # characters. Longer values stand in records, but are never asked for.


class Field(NamedTuple):
    """A field that can be asked for. `start` is the offset of its value in the record's text."""

    name: str
    value: str
    start: int


@dataclass
class Record:
    """`fields` are those whose name stands once and whose value is short."""

    text: str = ""
    fields: list[Field] = field(default_factory=list)


def _names(rng: Random, lexicon: Lexicon, count: int, variety: float) -> list[str]:
    style = rng.choice(NAME_STYLES)
    drawn: list[list[str]] = []
    for _ in range(count):
        words = lexicon.draw(rng, rng.choices([1, 2, 3], [12, 6, 1])[0])
        if drawn and rng.random() < LOOK_ALIKE_SHARE:
            other = rng.choice(drawn)[-2:]
            new = words[:1]
            words = rng.choice([new + other, other + new, other[:1] + new, new + other[-1:], other[-1:], other[:1]])
        drawn.append(words)
    names = [spelled(words, style if rng.random() < 0.9 else rng.choice(NAME_STYLES)) for words in drawn]
    return [name if rng.random() < variety else rng.choice(lexicon.common_words) for name in names]


def _entries(rng: Random, lexicon: Lexicon, count: int, variety: float, clutter: float) -> list[tuple[str, str]]:
    """Names and values. Clutter is long values, values that stand twice, and names that stand several times."""
    entries: list[tuple[str, str]] = []
    for name in _names(rng, lexicon, count, variety):
        value = lexicon.value(rng, 1 + round(6 * variety))
        kind = rng.random()
        if kind < 0.3 * clutter:
            value = ", ".join(lexicon.value(rng, 7) for _ in range(rng.randint(2, 5)))
        elif kind < 0.7 * clutter and entries:
            value = rng.choice(entries)[rng.random() < 0.8]
        elif kind < clutter:
            entries += [(name, lexicon.value(rng, 7)) for _ in range(rng.randint(1, 3))]
        entries.append((name, value))
    return entries


def invent_record(rng: Random, lexicon: Lexicon, count: int, variety: float = 1.0, clutter: float = 0.0) -> Record:
    """Returns a record of about `count` fields, of which at least one can be asked for.

    Args:
        rng: decides everything.
        lexicon: gives the words.
        count: how many names are drawn.
        variety: at 0, each name is one common word, each value one atom, and the notation has colons. At 1 all vary.
        clutter: how often, from 0 to 1, prose, comments and fields that cannot be asked for come between the others.
    """
    while True:
        notation = rng.choices(list(NOTATIONS), list(NOTATIONS.values()))[0] if rng.random() < variety else "colon"
        entries = _entries(rng, lexicon, count, variety, clutter)
        record = _written(rng, lexicon, entries, notation, clutter)
        if record.fields:
            return record


def _written(rng: Random, lexicon: Lexicon, entries: list[tuple[str, str]], notation: str, clutter: float) -> Record:
    names = [name for name, _ in entries]
    equals = rng.choice(["=", "=", " = "])
    is_json = notation == "json"
    depth = int(is_json)
    record = Record()
    if rng.random() < clutter:
        record.text += lexicon.scrap(rng, rng.randint(4, 16)) + "\n"
    record.text += "{\n" * is_json
    for index, (name, value) in enumerate(entries):
        if rng.random() < clutter / 2:
            interlude, depth = _interlude(rng, lexicon, notation, depth)
            record.text += interlude
        is_bare_number = value.isdigit() and rng.random() < 0.5
        is_quoted = not is_bare_number if is_json else notation != "colon" and rng.random() < 0.1
        quote = '"' * is_quoted
        label = f'"{name}": ' if is_json else name + (equals if notation == "equals" else ": ")
        record.text += "  " * depth + label + quote
        if names.count(name) == 1 and len(value) <= MAX_ANSWER:
            record.fields.append(Field(name, value, len(record.text)))
        has_comma = is_json and index < len(entries) - 1 and rng.random() < 0.9
        record.text += value + quote + "," * has_comma + "\n"
    record.text = (record.text + "}" * (is_json and rng.random() < 0.5)).rstrip()
    return record


def _interlude(rng: Random, lexicon: Lexicon, notation: str, depth: int) -> tuple[str, int]:
    """Lines that hold no field, and the depth of nesting after them."""
    indent = "  " * depth
    word, *items = lexicon.draw(rng, rng.randint(2, 3))
    prose = lexicon.scrap(rng, rng.randint(3, 12))
    if notation == "colon":
        return f" {prose}\n", depth
    if notation == "equals":
        return rng.choice([f"\n[{word.title()}]\n", f"# {prose}\n", f"\n# {prose}\n"]), depth
    if notation == "yaml":
        listed = "".join(f"{indent}  - {item}\n" for item in items)
        return rng.choice([(f"{word}:\n", 1), (f"{indent}{word}:\n{listed}", depth), (f"# {prose}\n", 0)])
    if depth > 1:
        return "  },\n", 1
    listed = ",\n".join(f'    "{item}"' for item in items)
    return rng.choice([(f'  "{word}": {{\n', 2), (f'  "{word}": [\n{listed}\n  ],\n', 1)])
