"""Reads and writes function calls as text. Nothing here executes what a model wrote."""

import ast
import json
import keyword
import operator
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from read_twice.chat.excerpts import CallExcerpt, find_excerpts

MAX_OUTPUT = 100_000  # characters of one call or list of calls; longer ones are malformed
MAX_BITS = 4096  # of an integer that arithmetic gives
ARITHMETIC = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
}  # fmt: skip
UNREADABLE = (ValueError, SyntaxError, TypeError, ArithmeticError, RecursionError, MemoryError)


class Call(NamedTuple):
    """A call to a tool.

    Attributes:
        name: the tool's.
        arguments: by their parameters' names.
    """

    name: str
    arguments: dict[str, Any]


def write_calls(calls: Sequence[Call]) -> str:
    """BFCL's form, `[f(a=1), g()]`."""
    written = (f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})" for name, given in calls)
    return f"[{', '.join(written)}]"


def is_writable(call: Call) -> bool:
    """Whether `write_calls` gives text that parses back."""
    return all(name.isidentifier() and not keyword.iskeyword(name) for name in (*call.name.split("."), *call.arguments))


def parse_calls(output: str, texts: Collection[tuple[str, str]] = ()) -> list[Call] | None:
    """The calls that an output makes, or None if it makes none or one of them does not parse.

    Args:
        output: the model's text, with any reasoning, sentences, fences and markers.
        texts: the (function, parameter) pairs that take a string. XML does not tell "5" from 5.
    """
    if (calls := parse_as_bfcl(output)) is not None:
        return calls
    answer, excerpts = find_excerpts(output)
    if answer.strip() and (calls := parse_as_bfcl(answer.strip())) is not None:
        return calls
    with suppress(*UNREADABLE):
        return [call for excerpt in excerpts for call in _from_excerpt(excerpt, texts)] or None
    return None


def parse_as_bfcl(output: str) -> list[Call] | None:
    """As BFCL's own decoder: the output is a Python list of calls and nothing else."""
    with suppress(*UNREADABLE):
        return _from_python(output.strip("`\n "))
    return None


def _from_excerpt(excerpt: CallExcerpt, texts: Collection[tuple[str, str]]) -> list[Call]:
    _, text, name, elements = excerpt
    if name is not None and elements is not None:
        return [Call(name, {key: v if (name, key) in texts else _typed(v) for key, v in elements.items()})]
    if name is not None:
        return [call_from_json({"name": name, "arguments": _data(text)})]
    if not text:
        raise ValueError("no call")
    if not text.removeprefix("[").lstrip().startswith("{"):
        return _from_python(text)
    found = _data(text)
    if isinstance(found, dict):  # one call, or a whole message in OpenAI's format
        found = found.get("tool_calls") or [found.get("function_call", found)]
    return [call_from_json(value) for value in found]


def _data(text: str) -> Any:
    """JSON, or the same in Python's spelling, as Hermes writes it."""
    try:
        return json.loads(_bounded(text))
    except json.JSONDecodeError:
        return _value(_expression(text))


def _typed(text: str) -> Any:
    with suppress(*UNREADABLE):
        return _data(text.strip())
    return text


def _bounded(text: str) -> str:
    if len(text) > MAX_OUTPUT:
        raise ValueError("too long")
    return text


def _expression(text: str) -> ast.expr:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that of an unknown escape in a string
        return ast.parse(_bounded(text), mode="eval").body


def _from_python(text: str) -> list[Call]:
    body = _expression("[" * (not text.startswith("[")) + text + "]" * (not text.endswith("]")))
    return [_call(node) for node in (body.elts if isinstance(body, ast.List) else [body])]


def _call(node: ast.expr) -> Call:
    """As in BFCL, positional arguments are dropped."""
    if not isinstance(node, ast.Call):
        raise ValueError("not a call")
    return Call(ast.unparse(node.func), {str(given.arg): _value(given.value) for given in node.keywords})


def _value(node: ast.expr | None) -> Any:
    """As in BFCL, a bare word, a subscript and a call without keywords stand for their own text."""
    match node:
        case ast.Constant(value=value):
            return "..." if value is Ellipsis else value
        case ast.List(elts=items):
            return [_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item) for item in items)
        case ast.Dict(keys=keys, values=values):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Name() | ast.Subscript() | ast.Call(keywords=[]):
            return ast.unparse(node)
        case ast.Call():
            return dict([_call(node)])
    return _number(node)


def _number(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -_number(operand) if isinstance(sign, ast.USub) else _number(operand)
        case ast.BinOp(left=left, op=kind, right=right) if type(kind) in ARITHMETIC:
            a, b = _number(left), _number(right)
            bits = [abs(int(number)).bit_length() for number in (a, b)]
            if (bits[0] * abs(b) if isinstance(kind, ast.Pow) else sum(bits)) <= MAX_BITS:
                return ARITHMETIC[type(kind)](a, b)
    raise ValueError("not a value")


def call_from_json(value: Any) -> Call:
    """{"name", "arguments"}, perhaps under "function". The arguments may be called "parameters", or be JSON text."""
    value = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a `name`")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        arguments = {}  # with other keys, it is data that happens to have a name
    arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call needs an object as its `arguments`")
    return Call(value["name"], arguments)
