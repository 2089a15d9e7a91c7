"""Notices when Python that a kernel mirrors is no longer the Python that the kernel was written for.

mirrored.json has a digest of every such method, and of each function, class and number of ours that it names. Comments,
docstrings and annotations do not count. An edit to the source changes a digest, and so does an assignment.
"""

import ast
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from read_twice.support.authorship import is_our_code, module_name_of

TABLE = Path(__file__).with_name("mirrored.json")
NOT_MIRRORED = ("initialise", "native_form")
SPECIAL_METHODS = ("__init__", "__call__")
IDLE_FIELDS = ("annotation", "returns", "type_comment", "ctx", "kind")  # of the syntax tree
ANOTHERS = "another's"  # the digest of whatever is not ours, such as `torch`. The table leaves those out.


class Binding(NamedTuple):
    """A name in a class or a module, and what it stood for."""

    title: str
    namespace: Mapping[str, Any]
    key: str
    value: Any
    digest: str | None  # None where an installation has no source files


class Survey:
    """All that a class or a function runs. From model code it follows no call into an operator, which has its own."""

    def __init__(self, root: Any, methods: tuple[str, ...] = ()) -> None:
        """With `methods`, it covers those of a class, and nothing that they call."""
        self.bindings: dict[str, Binding] = {}
        self.codes: list[tuple[FunctionType, CodeType]] = []
        self.sizes: list[tuple[Mapping[str, Any], int]] = []
        self.follows_calls = not methods
        self.is_of_an_operator = not isinstance(root, type)
        if isinstance(root, type):
            self._add_class(root, methods)
        elif isinstance(root, FunctionType):
            self._add(_title(root, root.__name__), {"": root}, "")
        owners = [owner.__name__ for owner in getattr(root, "__mro__", ())]
        self.methods = [each.key for each in self.bindings.values() if each.title.partition(".")[0] in owners]
        self.edit = next((each.title for each in self.bindings.values() if _is_edited(each)), None)

    def is_current(self) -> bool:
        """A few microseconds, so that every call can ask."""
        return (
            all(each.namespace.get(each.key) is each.value for each in self.bindings.values())
            and all(function.__code__ is code for function, code in self.codes)
            and all(len(namespace) == size for namespace, size in self.sizes)
        )

    def _add_class(self, kind: type, methods: tuple[str, ...] = ()) -> None:
        for owner in filter(is_our_code, kind.__mro__):
            namespace = vars(owner)
            self.sizes.append((namespace, len(namespace)))
            for key, value in namespace.items():
                is_code = callable(value) or isinstance(value, property | classmethod)
                is_wanted = key in SPECIAL_METHODS or not (key.startswith("__") or key in NOT_MIRRORED)
                if key in methods if methods else is_code and is_wanted:
                    self._add(f"{owner.__name__}.{key}", namespace, key, stranger="assigned")

    def _add(self, title: str, namespace: Mapping[str, Any], key: str, stranger: str = ANOTHERS) -> None:
        if title in self.bindings:
            return
        value = namespace[key]
        target: Any = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if module_name_of(target).startswith(("torch.", "transformers.")):  # a decorator, as of checkpointing
            target = getattr(target, "__wrapped__", target)
        is_our_function = isinstance(target, FunctionType) and is_our_code(target)
        is_our_class = isinstance(target, type) and is_our_code(target)
        digest: str | None = stranger
        names: frozenset[str] = frozenset()
        if is_our_function:
            self.codes.append((target, target.__code__))
            digest, names = _read_function(target.__code__)
        elif is_our_class:
            digest = target.__name__
        elif isinstance(target, int | float):
            digest = repr(target)
        self.bindings[title] = Binding(title, namespace, key, value, digest)

        enters_an_operator = ".kernels." in module_name_of(target) and not self.is_of_an_operator
        if enters_an_operator or not self.follows_calls:
            return
        if is_our_class and not (issubclass(target, tuple) or dataclasses.is_dataclass(target)):
            self._add_class(target)
        for name in sorted(names):
            if name in target.__globals__:
                self._add(_title(target, name), target.__globals__, name)


def _title(function: FunctionType, name: str) -> str:
    return f"{module_name_of(function).partition('.')[2]}.{name}"


@functools.cache
def recorded_digests() -> dict[str, str]:
    """Empty in a saved folder's copy of this code, whose Triton kernels have only their check on first use."""
    return json.loads(TABLE.read_text("utf-8")) if TABLE.exists() else {}


def _is_edited(binding: Binding) -> bool:
    recorded = recorded_digests()
    return bool(recorded) and binding.digest not in (None, recorded.get(binding.title, ANOTHERS))


_surveys: dict[tuple[Any, tuple[str, ...]], Survey] = {}


def survey(root: Any, methods: tuple[str, ...] = ()) -> Survey:
    """That of a class or a function as it is now. Its `edit` names the first part that has changed, if any has."""
    known = _surveys.get((root, methods))
    if known is None or not known.is_current():
        known = _surveys[root, methods] = Survey(root, methods)
    return known


def _read_function(code: CodeType) -> tuple[str | None, frozenset[str]]:
    """Its digest, which is the same in every version of Python, and the names that it uses."""
    if not os.path.isfile(code.co_filename):
        return None, frozenset()
    definitions = _definitions(code.co_filename, os.path.getmtime(code.co_filename))
    outline = list(_outline(definitions.get((code.co_name, code.co_firstlineno))))
    names = frozenset(value for field, value in outline if field == "id") - {*code.co_varnames, *code.co_cellvars}
    return hashlib.sha256(ascii(outline).encode()).hexdigest()[:8], names


@functools.cache
def _definitions(file: str, modified: float) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line. `modified` makes a changed file another key."""
    functions = (node for node in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(node, ast.FunctionDef))
    return {(node.name, first_line(node)): node for node in functions}


def first_line(definition: ast.FunctionDef | ast.ClassDef) -> int:
    """With its decorators, as a code object counts."""
    return definition.decorator_list[0].lineno if definition.decorator_list else definition.lineno


def _outline(node: Any, field: str = "") -> Iterator[tuple[str, Any]]:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if node is None or field in IDLE_FIELDS or is_docstring or isinstance(node, ast.JoinedStr):
        return
    if isinstance(node, list):
        for item in node:
            yield from _outline(item, field)
    elif isinstance(node, ast.AST):
        yield field, type(node).__name__
        for name, child in ast.iter_fields(node):
            yield from _outline(child, name)
        yield field, "end"
    else:
        yield field, node
