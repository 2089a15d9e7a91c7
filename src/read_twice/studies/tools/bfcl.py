"""Reads BFCL's questions and answer keys, from a folder or from their publisher."""

import hashlib
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import cached_assets_path

from read_twice.support.checks import require
from read_twice.support.files import staged
from read_twice.text.messages import Message
from read_twice.text.records import read_records
from read_twice.tools.calls import Call

COMMIT = "6ea57973c7a6097fd7c5915698c54c17c5b1b6c8"
ORIGIN = (
    f"https://raw.githubusercontent.com/ShishirPatil/gorilla/{COMMIT}/berkeley-function-call-leaderboard/bfcl_eval/data"
)
GIVE_A_FOLDER = "Give a folder with BFCL's files as --data, or to a command that trains as --bfcl."
MAX_DOWNLOAD = 2**24  # bytes of a file
HASHES = {  # how the SHA-256 of each category's questions and of its keys begin
    "simple_python": ("82dd63ba502eb252", "90cd5bc653690ee8"),
    "multiple": ("aef168155ebd74b7", "244e00ce9395df94"),
    "parallel": ("19f51a82eff42e5d", "8a6aa19c1adddc6a"),
    "live_simple": ("1af2ac87dca47556", "fec9cfa9744a936f"),
    "irrelevance": ("2b6ed4c2e992cdcf",),
}
CATEGORIES = tuple(HASHES)
UNPINNED = ("live_multiple",)  # read from a folder only

Tool = dict[str, Any]  # its name, description and parameters


class Entry(NamedTuple):
    """An expected call lists each parameter's acceptable values. Nothing is expected of an irrelevant request.

    `request` is the text of all its `messages`.
    """

    id: str
    request: str
    tools: list[Tool]
    expected: list[Call]
    messages: Sequence[Message] = ()

    @property
    def conversation(self) -> Sequence[Message]:
        return self.messages or [{"role": "user", "content": self.request}]

    @property
    def needed(self) -> list[Tool]:
        """The tools that a fair pool must hold."""
        names = {call.name for call in self.expected}
        return [tool for tool in self.tools if tool["name"] in names or not names]


def contents(entries: Sequence[Entry]) -> list[Any]:
    """What a folder's digest of its questions covers."""
    return [(entry.id, entry.request, entry.tools, entry.expected) for entry in entries]


def _files(category: str) -> list[str]:
    folders = ("",) if category == "irrelevance" else ("", "possible_answer/")
    return [f"{folder}BFCL_v4_{category}.json" for folder in folders]


def download(category: str) -> Path:
    """The folder that holds the category as it was at COMMIT."""
    require(category in HASHES, f"{category} is not fetched by itself. {GIVE_A_FOLDER}")
    folder = cached_assets_path("read-twice", "bfcl", COMMIT)
    for name, wanted in zip(_files(category), HASHES[category], strict=True):
        if (folder / name).exists():
            continue
        try:
            with urllib.request.urlopen(f"{ORIGIN}/{name}", timeout=60) as response:
                content = response.read(MAX_DOWNLOAD)
        except OSError as error:
            raise OSError(f"{ORIGIN}/{name} could not be fetched ({error}). {GIVE_A_FOLDER}") from None
        if not hashlib.sha256(content).hexdigest().startswith(wanted):
            raise OSError(f"{ORIGIN}/{name} is not the pinned file. {GIVE_A_FOLDER}")
        with staged(folder / name) as draft:
            draft.write_bytes(content)
    return folder


def read_entries(category: str, folder: str | None = None) -> list[Entry]:
    paths = [(download(category) if folder is None else Path(folder)) / name for name in _files(category)]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist; give the folder of BFCL's v4 files and possible_answer/.")
    keys = {record.get("id"): record for path in paths[1:] for _, record in read_records(str(path), ())}
    entries = []
    for place, record in read_records(str(paths[0]), ()):
        try:
            answers = keys[record["id"]]["ground_truth"] if paths[1:] else []
            messages = [{"role": given["role"], "content": given["content"]} for given in record["question"][0]]
            request = "\n\n".join(message["content"] for message in messages)
            expected = [Call(name, dict(key)) for answer in answers for name, key in answer.items()]
            entries.append(Entry(record["id"], request, record["function"], expected, messages))
            offered = {tool["name"]: tool["parameters"]["properties"] for tool in record["function"]}
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{place}: not a BFCL entry with an answer key ({error!r}). Use its v4 files.") from None
        require(all(call.name in offered for call in expected), f"{place}: its key calls a function that it lacks.")
    require(entries, f"{paths[0]} holds no questions.")
    return entries
