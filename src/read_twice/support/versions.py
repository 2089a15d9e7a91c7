"""Differences between the supported transformers releases, and a warning for releases that are newer than those."""

import functools
import inspect
import sys
import warnings
from typing import Any

from packaging.version import Version
from transformers import GenerationMixin

NEWEST_TESTED = {"transformers": "5.27", "peft": "0.22", "trl": "1.21"}  # with any patch release

# The cache's name in `generate` and in model outputs.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_NAME = "cache" if "cache" in _PARAMETERS else "past_key_values"


def either_cache(cache: Any, past_key_values: Any) -> Any:
    """The cache that a caller gave under either of its names."""
    if cache is not None and past_key_values is not None and cache is not past_key_values:
        raise ValueError("`cache` and `past_key_values` are two names for one argument; pass only one.")
    return past_key_values if cache is None else cache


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
