"""Lets transformers' server load a merged copy of an adapter, while its clients go on using the adapter's name.

The server loads by name, in processes that it spawns, so the two names reach them through the environment.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedModel

VARIABLE = "READ_TWICE_STAND_IN"
LOADERS = (AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedModel)


@contextmanager
def standing_in(name: str, folder: str) -> Iterator[None]:
    os.environ[VARIABLE] = json.dumps({name: folder})
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def redirect_loading() -> None:
    """For the server's own processes. It does nothing unless they were started under `standing_in`."""
    if VARIABLE in os.environ:
        for loader in LOADERS:
            _redirect(loader, json.loads(os.environ[VARIABLE]))


def _redirect(loader: Any, folders: dict[str, str]) -> None:
    load = loader.from_pretrained.__func__

    def from_pretrained(cls: type, name: Any, *args: Any, **options: Any) -> Any:
        return load(cls, folders.get(name, name), *args, **options)

    loader.from_pretrained = classmethod(from_pretrained)
