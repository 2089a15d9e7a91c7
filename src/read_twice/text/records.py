"""Reads training records from a local file or a hub data set, each with the place it came from."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from huggingface_hub import hf_hub_download

from read_twice.text.decoding import decoding, encoding_of, require_no_nul
from read_twice.text.tables import Lines, from_arrow, read_table

HUB_FILE = "hf://datasets/"
JUDGED_BYTES = 2**24  # at the start of a file, which say what its encoding is
MAX_RECORD = 256 * 2**20  # characters

Located = Iterator[tuple[str, dict[str, Any]]]
Refuse = Callable[[ValueError], None]


@dataclass(frozen=True)
class Sources:
    """Files or hub data sets that are read one after another. `encoding` is the files', and `split` the data sets'."""

    names: Sequence[str]
    encoding: str = "utf-8-sig"
    split: str = "train"

    def records(self, columns: Sequence[str], refuse: Refuse | None = None) -> Located:
        """As `read_records`. Nothing is opened until the first record is asked for."""
        for name in self.names:
            yield from read_records(name, columns, self.encoding, self.split, refuse=refuse)


def read_records(
    source: str,
    columns: Sequence[str],
    encoding: str = "utf-8-sig",
    split: str = "train",
    keep_keys: bool = False,
    refuse: Refuse | None = None,
) -> Located:
    """Yields ("file:line", record), with keys in lower case. A table's header is the row naming one of `columns`.

    A line that is no record is an error, or goes to `refuse`. Damage that leaves the rest in doubt is always an error.
    """
    path = _from_hub(source) if source.startswith(HUB_FILE) else Path(source)
    suffix = _suffix(path.name)
    if suffix in READERS or (path.is_file() and suffix != ".parquet"):
        if suffix not in READERS:
            raise ValueError(f"{source} is not a known kind of file; use {', '.join(READERS)} or .parquet.")
        found = _from_file(path, suffix, columns, encoding)
    else:
        found = _from_datasets(str(path) if source.startswith(HUB_FILE) else source, split)
    for place, record in found:
        if not isinstance(record, dict | ValueError):
            record = ValueError(f"{place}: a record must be a JSON object, not a {type(record).__name__}.")
        if isinstance(record, dict):
            yield place, record if keep_keys else with_plain_keys(record)
        elif refuse is None:
            raise record
        else:
            refuse(record)


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def is_table(source: str) -> bool:
    """Whether every value in the file is text, whatever it was before it was saved."""
    return READERS.get(_suffix(source)) is _table


def with_plain_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def _from_hub(source: str) -> Path:
    """One file of a data set, for those that `datasets` cannot read because their records differ in shape."""
    parts = source.removeprefix(HUB_FILE).split("/", 2)
    if len(parts) < 3:
        raise ValueError(f"{source} must name a file, as {HUB_FILE}OWNER/NAME/PATH.")
    return Path(hf_hub_download("/".join(parts[:2]), parts[2], repo_type="dataset"))


def _from_file(path: Path, suffix: str, columns: Sequence[str], encoding: str) -> Iterator[tuple[str, Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    errors = "surrogateescape" if READERS[suffix] is _json_lines else "strict"  # there, a bad byte spoils one record
    try:
        if path.is_file():
            with opener(path, "rb") as start:
                encoding = _encoding_of_start(start, encoding)
        with decoding(str(path)), opener(path, "rt", encoding=encoding, errors=errors) as file:
            for line, record in READERS[suffix](file, str(path), columns):
                yield f"{path}:{line}", record
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or is not gzip ({error}). Copy or download it again.") from None


def _encoding_of_start(file: BinaryIO, given: str) -> str:
    """A file may be huge, so its first lines decide. If they are plain ASCII, they say nothing against `given`."""
    start = file.read(JUDGED_BYTES) + file.readline(JUDGED_BYTES)
    found = encoding_of(start, given)
    is_whole = not file.read(1)
    return given if found == "utf-8" and start.isascii() and not is_whole else found


def _bounded(text: str, place: str) -> str:
    if len(text) > MAX_RECORD:
        raise ValueError(f"{place}: more than {MAX_RECORD:,} characters in one piece; use shorter JSON lines.")
    return text


def _whole(file: TextIO, name: str) -> str:
    text = _bounded(file.read(MAX_RECORD + 1), name)
    require_no_nul(text, name)
    return text


def _lines(file: TextIO, name: str) -> Lines:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        yield number, _bounded(line, f"{name}:{number}")


def _decode(text: str, start: int, place: str) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: not valid JSON ({error.msg}, column {error.colno}). Mend this record.") from None
    except RecursionError:
        raise ValueError(f"{place}: the JSON is nested too deeply to be a record.") from None
    except ValueError:
        raise ValueError(f"{place}: a number has thousands of digits. Put it in quotation marks.") from None


def _json_lines(file: TextIO, name: str, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    for number, line in _lines(file, name):
        if line.strip() == "[":
            raise ValueError(f"{name}:{number}: this is one JSON list, not JSON lines; rename the file to .json.")
        if line := line.strip():
            yield number, _record_or_fault(line, f"{name}:{number}")


def _record_or_fault(line: str, place: str) -> Any:
    try:
        with decoding(place):
            line.encode()  # fails on the bytes that could not be decoded
        require_no_nul(line, place)
        record, end = _decode(line, 0, place)
    except ValueError as error:
        return error
    if end < len(line):
        return ValueError(f"{place}: text follows the record; put one JSON object on each line.")
    return record


def _json_values(file: TextIO, name: str, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """A list of records, or records one after another, laid out in any way."""
    text = _whole(file, name).rstrip()
    is_list = text.lstrip().startswith("[")
    if is_list and not text.endswith("]"):
        raise ValueError(f"{name}: the list is never closed, so the file is truncated. Copy or download it again.")
    gap = re.compile(r"\s*,?\s*")
    position, stop = (text.index("[") + 1, len(text) - 1) if is_list else (0, len(text))
    line = 1
    counted = 0
    while (position := gap.match(text, position).end()) < stop:  # type: ignore[union-attr]
        line = line + text.count("\n", counted, position)
        counted = position
        record, position = _decode(text, position, f"{name}:{line}")
        yield line, record


def _plain_text(file: TextIO, name: str, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    yield 1, {"text": _whole(file, name)}


def _table(file: TextIO, name: str, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    def lines() -> Lines:
        for number, line in _lines(file, name):
            require_no_nul(line, f"{name}:{number}")
            yield number, line

    def again() -> Lines:
        file.seek(0)
        return lines()

    csv.field_size_limit(MAX_RECORD)
    # A header of one column fits every separator, so the file's own comes first.
    separators = "\t,;|" if _suffix(name) == ".tsv" else ",;\t|"
    return read_table(lines(), again if file.seekable() else None, name, columns, separators)


def _from_datasets(source: str, split: str) -> Iterator[tuple[str, Any]]:
    """A Parquet file, a data set's folder, or a hub id with an optional ":config"."""
    try:
        from datasets import load_dataset
    except ImportError:
        raise ValueError(f"{source} is not a local text file, and reading it needs `pip install datasets`.") from None
    if source.lower().endswith(".parquet"):
        rows = load_dataset("parquet", data_files=source, split="train")
    else:
        name, _, config = (source, "", "") if Path(source).exists() else source.partition(":")
        rows = load_dataset(name, config or None, split=split)
    for number, row in enumerate(rows, 1):
        yield f"{source}, row {number}", from_arrow(row)


READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_values,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _plain_text,
    ".md": _plain_text,
}
