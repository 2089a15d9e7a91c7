"""Finds, reads and writes function calls as text. Nothing here executes what a model wrote.

A stretch is taken whole, up to its closing bracket, so nothing inside its strings is ever read as markup.
"""

import ast
import json
import keyword
import operator
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from read_twice.text.reasoning import REASONING

# Some templates open the block in the prompt. `<|end|>` also ends Phi's turns, so alone it says nothing.
REASONING_END = re.compile("|".join(re.escape(end) for end in REASONING.values() if end != "<|end|>"))
MARKERS = (
    "<tool_call>", "<|tool_call|>", "<function_call>", "<functioncall>", "<TOOLCALL>", "[TOOL_CALLS]", "<|python_tag|>",
    "<|python_start|>", "<|tool_call_start|>",
)  # fmt: skip
# A marker and a function's name, which the arguments follow as a JSON object. The one group is the name.
BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
DEEPSEEK_BEGIN = f"<{BAR}tool{SPACE}call{SPACE}begin{BAR}>"
DEEPSEEK_SEPARATOR = f"<{BAR}tool{SPACE}sep{BAR}>"
HEADINGS = (
    r"\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?",
    r"<function=([\w.-]+)>",
    rf"{DEEPSEEK_BEGIN}(?:function{DEEPSEEK_SEPARATOR})?([\w.-]+)(?:{DEEPSEEK_SEPARATOR}|\s*```json)",
    r"to=functions\.([\w.-]+)(?:\s|<\|\w+\|>|commentary|json){1,12}",
)
NAME = r"[^\W\d][\w.]*"
KEYWORD = r"\(\s*(?:\w+\s*=(?!=)|\))"
LANDMARKS = {
    "reasoning": "|".join(map(re.escape, REASONING)),
    "reasoning_end": REASONING_END.pattern,
    "heading": rf"(?:{'|'.join(HEADINGS)})\s*(?=\{{)",
    "elements": r"<function=[\w.-]+>",
    "marker": "|".join(map(re.escape, MARKERS)),
    "fence": r"```(?:\w+(?=\s))?",
    "json": r"""(?=(?:\[\s*)?\{\s*["'])""",
    "list": rf"(?<!\w)(?=\[\s*{NAME}\()",
    "bare": rf"(?<![\w.]){NAME}(?={KEYWORD})",
    "plain_heading": r'(?<![\w.-])[\w.-]+(?=\{["}])',  # Mistral's, decoded without its special tokens
}
LANDMARK = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in LANDMARKS.items()))
AFTER_MARKER = re.compile(rf"\s*(?:```\w*\s*)?(?P<call>(?:{NAME}(?=\())?(?=[(\[{{]))?")
BETWEEN_CALLS = re.compile(r"(?:[\s,;]|</tool_call>)*")
COMMENTS = re.compile(r"(?:\s|#[^\n]*|//[^\n]*)*")
ENDS_LINE = re.compile(r"[ \t`*.]*(?:[\r\n,;<#]|\Z)")
STRINGS = (rf"{quote}(?:\\.|.)*?(?:{quote}|\Z)" for quote in ('"""', "'''", '"', "'"))
TOKEN = re.compile("|".join([*STRINGS, r"#[^\n]*", r"[()\[\]{}]"]), re.DOTALL)
NAMES_ARGUMENTS = re.compile(r"""["'](?:arguments|parameters)["']\s*:""")
ONLY_NAME = re.compile(r'\[?\s*\{\s*"name"\s*:\s*"[\w.]+"\s*\}\s*\]?')
OPENS_WITH_KEYWORD = re.compile(rf"\[\s*{NAME}{KEYWORD}")
PARAMETER = re.compile(r"\s*<parameter=([^<>]+)>(?:\r?\n)?(.*?)(?:\r?\n)?</parameter>", re.DOTALL)
ELEMENTS_END = re.compile(r"\s*</function>")


class Rank(IntEnum):
    """How plainly a stretch is a call. Only an output's highest rank counts: the rest is talk about those calls."""

    BARE = 0
    BRACKETED = 1
    MARKED = 2


class CallExcerpt(NamedTuple):
    """Calls in `text`, or with a `name` one call's arguments: in `text` as an object, or as `elements` of XML."""

    rank: Rank
    text: str = ""
    name: str | None = None
    elements: dict[str, str] | None = None


def find_excerpts(output: str) -> tuple[str, list[CallExcerpt]]:
    """What follows the output's reasoning, and the stretches that are meant as calls, whether or not they parse."""
    scan = _Scan(output)
    while found := LANDMARK.search(output, scan.position):
        scan.visit(found)
    best = max((excerpt.rank for excerpt in scan.excerpts), default=None)
    return output[scan.answer_start :], [excerpt for excerpt in scan.excerpts if excerpt.rank == best]


def _closing(text: str, start: int) -> int | None:
    """Where the first bracket from `start` on has been closed."""
    depth = 0
    for token in TOKEN.finditer(text, start):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth <= 0:
            return token.end()
    return None


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


class _Scan:
    """Each step moves `position` forward."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.answer_start = 0
        self.excerpts: list[CallExcerpt] = []
        self.is_fenced = self.has_reasoned = False
        self.last_call_end = -1

    def visit(self, found: re.Match[str]) -> None:
        match found.lastgroup:
            case "reasoning":
                self._skip_to(REASONING[found[0]], found.end())
                self.has_reasoned = True
                self.answer_start = self.answer_start if self.excerpts else self.position
            case "reasoning_end":
                self._end_reasoning(found.end())
            case "fence":
                self._fence(found)
            case "marker":
                self._marker(found)
            case "heading":
                name = next(group for group in found.groups() if group and group != found[0])
                self._keep(CallExcerpt(Rank.MARKED, self._take(found.end()), name))
            case "elements":
                self._elements(found)
            case _:
                self._unmarked(found)

    def _skip_to(self, end: str, start: int) -> None:
        place = self.text.find(end, start)
        self.position = len(self.text) if place < 0 else place + len(end)

    def _end_reasoning(self, end: int) -> None:
        """A block that the prompt opened ends here, so all that came before was a draft."""
        self.position = end
        if not self.has_reasoned:
            self.excerpts = []
            self.answer_start = end
            self.has_reasoned = True
            self.is_fenced = False

    def _take(self, start: int) -> str:
        """The text up to the closing bracket. Without one it runs to the output's end, or to that of its reasoning."""
        end = _closing(self.text, start)
        if end is None:
            draft_end = None if self.has_reasoned else REASONING_END.search(self.text, start)
            end = draft_end.start() if draft_end else len(self.text)
        self.position = end
        return self.text[start:end]

    def _keep(self, excerpt: CallExcerpt) -> None:
        self.excerpts.append(excerpt)
        self.last_call_end = self.position

    def _fence(self, found: re.Match[str]) -> None:
        """A fence that opens with anything but a call holds a program, or data."""
        self.position, self.is_fenced = found.end(), not self.is_fenced
        if not self.is_fenced:
            return
        self.position = _end_of(COMMENTS, self.text, found.end())
        if not LANDMARK.match(self.text, self.position):
            self._skip_to("```", self.position)
            self.is_fenced = False

    def _marker(self, found: re.Match[str]) -> None:
        after = AFTER_MARKER.match(self.text, found.end())
        assert after is not None
        is_mentioned = self.text[self.position : found.start()].rstrip(" `")[-1:].isalpha()
        self.position = found.end()
        self.is_fenced ^= "```" in after[0]
        if after["call"] is not None:
            return self._keep(CallExcerpt(Rank.MARKED, self._take(after.start("call"))))
        self.position = after.end()
        if not (is_mentioned or self.position == len(self.text) or LANDMARK.match(self.text, self.position)):
            self._keep(CallExcerpt(Rank.MARKED))  # a call was announced, and something else came

    def _elements(self, found: re.Match[str]) -> None:
        elements = {}
        self.position = found.end()
        while parameter := PARAMETER.match(self.text, self.position):
            elements[parameter[1]], self.position = parameter[2], parameter.end()
        if end := ELEMENTS_END.match(self.text, self.position):
            self.position = end.end()
            self._keep(CallExcerpt(Rank.MARKED, name=found[0].removeprefix("<function=")[:-1], elements=elements))
        else:
            self.position = len(self.text)
            self._keep(CallExcerpt(Rank.MARKED))

    def _unmarked(self, found: re.Match[str]) -> None:
        before = self.text[self.position : found.start()]
        continues = self.position == self.last_call_end and BETWEEN_CALLS.fullmatch(before)
        starts_apart = continues or before.rstrip(" \t`*")[-1:] in ("", *"\r\n:.!?->")
        name = found[0] if found.lastgroup == "plain_heading" else None
        if name and not starts_apart:  # a word that runs into an object
            self.position = found.end()
            return
        text = self._take(found.end() if name else found.start())
        stands_apart = starts_apart and ENDS_LINE.match(self.text, self.position)
        if name:
            has_its_own_name = '"name"' in text and NAMES_ARGUMENTS.search(text)
            is_call = True
            name = None if has_its_own_name else name
        elif found.lastgroup == "json":
            is_failed_call = continues and ('"name"' in text or not text.endswith(("}", "]")))
            has_no_arguments = stands_apart and ONLY_NAME.fullmatch(text)
            is_call = bool(is_failed_call or has_no_arguments or NAMES_ARGUMENTS.search(text))
        elif found.lastgroup == "list":
            is_call = bool(stands_apart or OPENS_WITH_KEYWORD.match(text))
        else:
            is_call = bool(stands_apart)
        if is_call:
            own_rank = Rank.BARE if found.lastgroup == "bare" else Rank.BRACKETED
            self._keep(CallExcerpt(self.excerpts[-1].rank if continues else own_rank, text, name))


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
            a = _number(left)
            b = _number(right)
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
