"""Real records that are found on most machines, and the questions that can be asked of them."""

import importlib.metadata
import re
import shutil
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from read_twice.studies.records.invented import MAX_ANSWER

RECORD_LENGTH = 640  # characters. A longer record is cut after its last whole line within them.
NAME = r"[A-Za-z][\w-]*"
HEADER = re.compile(rf"^(?P<name>{NAME}): (?P<value>\S.*)$(?!\n[ \t])", re.MULTILINE)  # not one that is continued
SETTING = re.compile(rf'^(?P<name>{NAME}) ?= ?(?P<value>[^\s"].*)(?<!\\)$', re.MULTILINE)
JSON_STRING = re.compile(rf'^ *"(?P<name>{NAME})": "(?P<value>[^"\\\n]+)",?$', re.MULTILINE)


class Question(NamedTuple):
    """The `answer` is the value of the `field` in the `record`."""

    record: str
    field: str
    answer: str


class Kind(NamedTuple):
    """`find` gives the texts of this machine's records, and `line` matches a field whose value fills one line."""

    find: Callable[[], Iterable[str]]
    line: re.Pattern[str]


def _texts(paths: Iterable[Path]) -> Iterator[str]:
    return (path.read_text("utf-8", "replace") for path in sorted(paths) if path.is_file())


def _header_of(text: str) -> str:
    return text.partition("\n\n")[0]


def _python_packages() -> Iterator[str]:
    return (_header_of(package.read_text("METADATA") or "") for package in importlib.metadata.distributions())


def _debian_packages() -> Iterator[str]:
    return (record for status in _texts([Path("/var/lib/dpkg/status")]) for record in status.split("\n\n"))


def _npm_packages() -> Iterable[str]:
    """The manifests of the packages that npm itself comes with."""
    npm = shutil.which("npm")
    return _texts(Path(npm).resolve().parents[1].glob("node_modules/*/package.json")) if npm else ()


def _systemd_units() -> Iterator[str]:
    """Without the comments that open a file, which are mostly one licence."""
    units = _texts(path for path in Path("/lib/systemd/system").glob("*.*") if not path.is_symlink())
    return (unit[unit.find("[Unit]") :] for unit in units)


def _emails() -> Iterator[str]:
    """The messages of Python's own tests, which some distributions leave out."""
    return map(_header_of, _texts(Path(sysconfig.get_path("stdlib"), "test/test_email/data").glob("msg_*.txt")))


KINDS = {
    "Python packages": Kind(_python_packages, HEADER),
    "Debian packages": Kind(_debian_packages, HEADER),
    "npm packages": Kind(_npm_packages, JSON_STRING),
    "systemd units": Kind(_systemd_units, SETTING),
    "e-mails": Kind(_emails, HEADER),
}
UNSEEN_KIND = "e-mails"  # it has no development half


def questions_about(text: str, line: re.Pattern[str], length: int = RECORD_LENGTH) -> list[Question]:
    """Asks for each short ASCII value in the first `length` characters, if its name stands there only once."""
    text = text.strip()
    end = len(text) if len(text) <= length else text.rfind("\n", 0, length + 1)
    record = text[: max(end, 0)].rstrip()
    names = re.findall(rf'^[ "]*({NAME})"? ?[:=]', record, re.MULTILINE)
    questions = []
    for found in line.finditer(text):
        value = found["value"].strip()
        is_plain = value.isascii() and len(value) <= MAX_ANSWER
        if found.start() < len(record) and is_plain and names.count(found["name"]) == 1:
            questions.append(Question(record, found["name"], value))
    return questions


def real_records(kind: str, for_development: bool = False) -> list[str]:
    """Returns the texts of one half of a kind's records. Recipes are chosen on one half and reported on the other."""
    texts = sorted({text.strip() for text in KINDS[kind].find()})
    if kind == UNSEEN_KIND:
        return [] if for_development else texts
    return [text for text in texts if (zlib.crc32(text.encode()) % 2 == 0) == for_development]


def real_questions(kind: str, limit: int, for_development: bool = False) -> list[Question]:
    """Returns a seeded sample of at most `limit` questions. It is empty if this machine has no such records."""
    line = KINDS[kind].line
    questions = [asked for text in real_records(kind, for_development) for asked in questions_about(text, line)]
    return Random(0).sample(questions, min(limit, len(questions)))
