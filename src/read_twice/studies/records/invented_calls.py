"""Invents tools with new names, a request for one of them, and the call that answers it."""

from random import Random
from typing import Any, NamedTuple

from read_twice.studies.records.lexicon import Lexicon, number, spelled
from read_twice.text.messages import Message
from read_twice.text.tool_definitions import Tool
from read_twice.tools.calls import Call, is_writable

TYPES = {"integer": 16, "number": 4, "string": 14, "boolean": 2, "array": 2}  # with their weights
VERBS = ("get", "find", "calculate", "search", "create", "check", "convert", "update", "analyze", "generate")
OPENINGS = ("{verb} the", "{verb} a", "What is the", "Can you {verb} the", "I need to {verb}", "Please {verb}")
LINKS = (" ", " with ", " with a ", " for ", " of ", " in ", " from ", " to ", " at ", ", ", " and ", " and a ")
NAMED_VALUES = ("{name} of {value}", "{name} {value}", "{name} is {value}", "{value} {name}")
FIRST_IS_RIGHT = 0.7  # the share of pools whose first tool is known to be the right one, as if a retriever ranked them
OPTIONAL_GIVEN = 0.25  # the share of optional parameters that a request gives


class Exchange(NamedTuple):
    """`messages` are a request and a reply that calls one of the `tools`."""

    tools: list[Tool]
    messages: list[Message]


class Topic:
    """A few words that a pool's names, descriptions and request all draw on, as those of real tools do.

    `wordiness`, from 0 to 1, says how much other prose comes between them.
    """

    def __init__(self, rng: Random, lexicon: Lexicon, size: int, wordiness: float) -> None:
        self.rng = rng
        self.lexicon = lexicon
        self.words = lexicon.draw(rng, size)
        self.wordiness = wordiness

    def some_words(self, count: int) -> list[str]:
        """Returns words of the topic, and now and then another."""
        own = self.rng.sample(self.words, count)
        return [word if self.rng.random() < 0.6 else self.lexicon.draw(self.rng, 1)[0] for word in own]

    def filler(self, most_words: int) -> list[str]:
        """Returns a run of lower-case words from the text, which may be empty."""
        count = self.rng.randint(0, round(most_words * self.wordiness))
        return [word.lower() for word in self.lexicon.scrap(self.rng, count).split() if word.isalpha()]

    def sentence(self, opening: str, words: list[str]) -> str:
        """Returns a description that holds the words. Some go on to give examples, which are not to be copied."""
        rng = self.rng
        said = " ".join([opening, *self.filler(3), *words, *self.filler(9)])
        if rng.random() < 0.25 * self.wordiness:
            example = self.lexicon.value(rng, 2)
            said += rng.choice([f" (e.g., {example})", f". Default is {example}", f", such as '{example}'"])
        return said + "." * (rng.random() < 0.7)


def _schema(topic: Topic) -> dict[str, Any]:
    rng = topic.rng
    kind = rng.choices(list(TYPES), list(TYPES.values()))[0]
    if kind == "array":
        return {"type": kind, "items": {"type": rng.choice(["integer", "number", "string"])}}
    if kind == "string" and rng.random() < 0.1:
        return {"type": kind, "enum": topic.lexicon.draw(rng, rng.randint(2, 4))}
    return {"type": kind}


def _tool(topic: Topic, most_parameters: int) -> tuple[Tool, list[str]]:
    """Returns a tool, and the words that say what it does."""
    rng = topic.rng
    subject = topic.some_words(rng.choices([1, 2, 3, 4], [3, 6, 3, 1])[0])
    verb = rng.choice(VERBS)
    words = [verb] * (rng.random() < 0.6) + subject
    name = spelled(words, rng.choices(["snake_case", "camelCase"], [3, 1])[0])
    if rng.random() < 0.35:
        name = f"{spelled(topic.some_words(rng.randint(1, 2)), 'snake_case')}.{name}"
    properties = {}
    for _ in range(rng.randint(1, most_parameters) if rng.random() < 0.98 else 0):
        parameter = topic.some_words(rng.choices([1, 2, 3], [10, 7, 1])[0])
        if rng.random() < 0.06:
            parameter = [rng.choice("abcnxyz")]
        digit = rng.choice("12") * (rng.random() < 0.08)
        properties["_".join(parameter) + digit] = _schema(topic) | {"description": topic.sentence("The", parameter)}
    required = list(properties)[: rng.randint(max(1, len(properties) - 2), len(properties) + 1)]
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": topic.sentence(verb.title(), subject), "parameters": parameters}, subject


def _value(topic: Topic, schema: dict[str, Any]) -> tuple[Any, str]:
    """Returns a value, and how a request writes it."""
    rng = topic.rng
    kind = schema["type"]
    if "enum" in schema:
        choice = rng.choice(schema["enum"])
        return choice, choice
    if kind == "array":
        items = [_value(topic, schema["items"]) for _ in range(rng.randint(2, 4))]
        listed = ", ".join(written for _, written in items)
        return [item for item, _ in items], rng.choice([listed, f"[{listed}]"])
    if kind == "boolean":
        return True, ""
    if kind == "string":
        if rng.random() < 0.7:
            proper_name = " ".join(topic.lexicon.draw(rng, rng.choices([1, 2, 3], [6, 4, 1])[0])).title()
            return proper_name, proper_name
        text = topic.lexicon.value(rng, 2)
        quote = rng.choice("'\"")
        return text, f"{quote}{text}{quote}"
    whole = rng.choice("123456789") + number(rng, 4)[1:] + "0" * rng.choices([0, 1, 2], [6, 2, 1])[0]
    if kind == "number" and rng.random() < 0.6:
        fraction = float(f"{rng.choice(['0', whole])}.{rng.randint(1, 99)}")
        return fraction, str(fraction)
    return int(whole), whole


def _request(topic: Topic, tool: Tool, subject: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns a request and its arguments. Values come in the parameters' order, unless the request names them all."""
    rng = topic.rng
    schema = tool["parameters"]
    is_shuffled = rng.random() < 0.15
    arguments = {}
    phrases = []
    for name, parameter in schema["properties"].items():
        is_required = name in schema["required"]
        if not is_required and rng.random() >= OPTIONAL_GIVEN:
            continue
        arguments[name], written = _value(topic, parameter)
        is_named = is_shuffled or not is_required or not written or rng.random() < 0.5
        pattern = rng.choice(NAMED_VALUES) if is_named else "{value}"
        phrases.append(
            " ".join([*pattern.format(name=name.replace("_", " "), value=written).split(), *topic.filler(2)])
        )
    if is_shuffled:
        rng.shuffle(phrases)
    opening = rng.choice(OPENINGS).format(verb=rng.choice(VERBS))
    request = " ".join([opening[0].upper() + opening[1:], *topic.filler(3), *subject, *topic.filler(3)])
    request += "".join(rng.choice(LINKS) + phrase for phrase in phrases)
    return request + rng.choice([".", ".", "?", ""]), arguments


def invent_exchange(rng: Random, lexicon: Lexicon, pool_size: int, most_parameters: int, wordiness: float) -> Exchange:
    """Returns `pool_size` tools on one topic, with a request for one of them and its call."""
    while True:
        topic = Topic(rng, lexicon, 6 + 2 * pool_size, wordiness)
        pool = [_tool(topic, most_parameters) for _ in range(pool_size)]
        tool, subject = pool[0] if rng.random() < FIRST_IS_RIGHT else rng.choice(pool)
        request, arguments = _request(topic, tool, subject)
        call = Call(tool["name"], arguments)
        has_distinct_names = len({other["name"] for other, _ in pool}) == pool_size
        if has_distinct_names and is_writable(call):
            reply = {"role": "assistant", "content": "", "tool_calls": [{"function": call._asdict()}]}
            return Exchange([other for other, _ in pool], [{"role": "user", "content": request}, reply])
