"""Tells the user's own code from that of installed libraries."""

import functools
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

OUR_PACKAGE = "read_twice"
# These are libraries even where they run from a clone.
LIBRARIES = frozenset({OUR_PACKAGE, "torch", "transformers", "peft", "accelerate", "trl", *sys.stdlib_module_names})


def module_name_of(value: Any) -> str:
    """Where a function, class or module was written. `functools.wraps` does not disguise a function."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", "builtins"))


def is_our_code(value: Any) -> bool:
    return module_name_of(value).partition(".")[0] == OUR_PACKAGE


def is_users_code(value: Any) -> bool:
    """Whether it comes from a script, a notebook or a module that is not installed."""
    return _is_users_module(module_name_of(value))


@functools.cache
def _is_users_module(name: str) -> bool:
    if name.partition(".")[0] in LIBRARIES:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")]
    return file is None or not any(Path(file).resolve().is_relative_to(Path(each).resolve()) for each in installed)
