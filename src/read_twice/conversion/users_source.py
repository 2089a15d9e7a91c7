"""Writes users' classes out as one module, with the imports, helpers and constants that they name and nothing else.

So a class may come from a script or a notebook, and loading it runs none of the rest.
"""

import ast
import functools
import inspect
import linecache
import symtable
import sys
import textwrap
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from read_twice.kernels.mirror import first_line
from read_twice.support.authorship import is_users_code
from read_twice.support.checks import require


class UsersModule:
    """Raises a ValueError for anything that it cannot write so that it means the same."""

    def __init__(self) -> None:
        self.meanings: dict[str, Any] = {}
        self.imports: list[str] = []
        self.definitions: list[str] = []

    @property
    def text(self) -> str:
        imports = "\n".join(["from __future__ import annotations", *sorted(self.imports)])
        return "\n\n\n".join([imports, *self.definitions]) + "\n"

    def add(self, name: str, value: Any) -> None:
        """Makes `name` stand for `value` in the module."""
        if name in self.meanings:
            known = self.meanings[name]
            is_same = known is value or (_is_literal(known) and repr(known) == repr(value))
            require(is_same, f"`{name}` stands for two things in its code; rename one, or make the model anew")
            return
        self.meanings[name] = value
        if isinstance(value, ModuleType):
            require(not is_users_code(value), f"its code uses your module `{name}`; import single names from that")
            self.imports.append(f"import {value.__name__}" + ("" if name == value.__name__ else f" as {name}"))
        elif _is_literal(value):
            self.definitions.append(f"{name} = {value!r}")
        elif isinstance(value, type | FunctionType) and is_users_code(inspect.unwrap(value)):
            self._define(name, value)
        else:
            own_name = getattr(value, "__name__", "")
            written_in = str(getattr(value, "__module__", ""))
            places = (
                sys.modules.get(each) for each in (written_in.partition(".")[0], written_in)
            )  # the public one first
            home = next((each for each in places if getattr(each, own_name, None) is value), None)
            if home is None or is_users_code(home):
                raise ValueError(
                    f"its code uses `{name}`, a {type(value).__name__}; keep that in the config or a weight"
                )
            self.imports.append(f"from {home.__name__} import {own_name}" + ("" if name == own_name else f" as {name}"))

    def _define(self, name: str, value: Any) -> None:
        if name != value.__name__:
            require(value.__name__.isidentifier(), f"`{name}` is a lambda; write it with `def`")
            self.add(value.__name__, value)
            self.definitions.append(f"{name} = {value.__name__}")
            return
        source = source_of(value)
        namespace = _namespace_of(value)
        used = _outer_names(symtable.symtable(f"from __future__ import annotations\n{source}", name, "exec"))
        for word in sorted(set(used)):
            if word in namespace:
                self.add(word, namespace[word])
            else:
                is_builtin = hasattr(sys.modules["builtins"], word) or word.startswith("__") or word == name
                require(is_builtin, f"{name} uses `{word}` of the function around it; define {name} at the top level")
        self.definitions.append(source)


def _is_literal(value: Any) -> bool:
    if not isinstance(value, bool | int | float | str | tuple | list | dict | None):
        return False
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _functions_of(value: Any) -> list[FunctionType]:
    """Itself, or the methods that were written for a class."""
    members = vars(value).values() if isinstance(value, type) else [value]
    bare = (inspect.unwrap(getattr(each, "fget", None) or getattr(each, "__func__", each)) for each in members)
    functions = (each for each in bare if isinstance(each, FunctionType) and is_users_code(each))
    return [each for each in functions if each.__code__.co_filename != "<string>"]  # as a dataclass generates


@functools.cache
def source_of(value: Any) -> str:
    """A class's or a function's. It is kept, so that editing the file during a run does not change what is saved."""
    codes = [function.__code__ for function in _functions_of(value)]
    file = codes[0].co_filename if codes else getattr(sys.modules.get(value.__module__), "__file__", "")
    lines = linecache.getlines(file)  # which has a notebook's cells too
    for node in reversed(list(ast.walk(ast.parse("".join(lines))))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
            first = first_line(node)
            last = node.end_lineno or first
            if all(code.co_filename == file and first <= code.co_firstlineno <= last for code in codes):
                return textwrap.dedent("".join(lines[first - 1 : last])).rstrip()
    raise ValueError(f"{value.__name__} has no source, or has changed since it was defined; define it in a file")


def _namespace_of(value: Any) -> dict[str, Any]:
    """What the names in its source stood for."""
    namespace = dict(vars(sys.modules[value.__module__])) if value.__module__ in sys.modules else {}
    namespace = {base.__name__: base for base in getattr(value, "__bases__", ())} | namespace
    for function in _functions_of(value):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        namespace |= function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    return {name: each for name, each in namespace.items() if not name.startswith("__")} | {value.__name__: value}


def _outer_names(table: symtable.SymbolTable) -> Iterator[str]:
    is_top = table.get_type() == "module"
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (is_top or symbol.is_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _outer_names(child)
