"""Imports what only the studies need."""

import importlib
from typing import Any


def needs(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"This needs {module.partition('.')[0]}; run `pip install 'read-twice[studies]'`.") from None
