"""Imports what only an extra installs, and warns of libraries that are newer than the tested ones."""

import functools
import importlib
import sys
import warnings
from typing import Any

from packaging.version import Version


def needs(module: str, extra: str = "studies") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"This needs {module.partition('.')[0]}; run `pip install 'read-twice[{extra}]'`.") from None


NEWEST_TESTED = {"transformers": "5.27", "peft": "0.22", "trl": "1.21"}  # with any patch release


def warn_if_untested() -> None:
    """Once for each of those libraries that is in use. We rely on parts of them that may change without an error."""
    for library in NEWEST_TESTED:
        if library in sys.modules:
            _warn_if_newer(library, getattr(sys.modules[library], "__version__", "0"))


@functools.cache
def _warn_if_newer(library: str, installed: str) -> None:
    newest = NEWEST_TESTED[library]
    if Version(installed).release[:2] > Version(newest).release:
        warnings.warn(
            f"{library} {installed} is newer than {newest}, the newest that read-twice was tested with. If results "
            f"look wrong, upgrade read-twice, or run `pip install '{library}=={newest}.*'`.",
            stacklevel=2,
        )
