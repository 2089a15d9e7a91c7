"""Turns texts, files and folders into named documents."""

import hashlib
import itertools
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from read_twice.support.checks import require
from read_twice.text.decoding import decoding, encoding_of, require_no_nul
from read_twice.text.extraction import docx_text, html_text, pdf_pages, require_extractors

MAX_CHARACTERS_IN_ALL = 2**28  # of what is read at one time
MAX_FILES = 20_000  # in a folder, skipped ones included
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
MAX_MIB = {".pdf": 96, ".docx": 96} | dict.fromkeys(HTML_SUFFIXES, 32)  # of the kinds that a library reads
MAX_TEXT_MIB = 256
PLAIN_KIND = "text"
MARKDOWN_KIND = "markdown"
TABLE_KIND = "table"
CODE_KIND = "code"
LOG_KIND = "log"
KINDS = {  # of the files that a folder gives. A named file with any other suffix is plain text.
    suffix: kind
    for kind, suffixes in {
        PLAIN_KIND: ".txt .text .rst .adoc .org .tex .pdf",
        MARKDOWN_KIND: ".md .markdown .docx .html .htm .xhtml",
        TABLE_KIND: ".csv .tsv",
        LOG_KIND: ".log",
        CODE_KIND: ".py .pyi .js .jsx .ts .tsx .java .kt .scala .c .h .cc .cpp .hpp .cs .go .rs .rb .php .swift "
        ".lua .r .jl .pl .sh .sql .css .json .xml .yaml .yml .toml .ini .cfg .conf",
    }.items()
    for suffix in suffixes.split()
}
SUFFIXES = tuple(KINDS)
BARE_NAMES = ("readme", "license", "licence", "changelog", "news", "faq")  # plain text, which a folder gives too
GENERATED_FOLDERS = ("node_modules", "__pycache__", "site-packages")
UNREADABLE_SUFFIXES = (".doc", ".odt", ".rtf", ".pages", ".epub", ".ppt", ".pptx", ".odp", ".xls", ".xlsx", ".ods")
OTHER_CURES = " In Python, that is `encoding`. A PDF or DOCX must be given by a name that ends in .pdf or .docx."

Source = str | os.PathLike[str]  # a text, or a file or folder


class Origin(NamedTuple):
    """The file that a document was read from: its resolved path, a digest of its bytes, and the encoding given."""

    path: str
    digest: str
    encoding: str

    @property
    def is_gone(self) -> bool:
        return not os.path.isfile(self.path)

    def has_changed(self) -> bool:
        return self.is_gone or _digest(Path(self.path).read_bytes()) != self.digest


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Folder(NamedTuple):
    """One that was read whole: its resolved path, its name as given, and the files that it had to leave out."""

    path: str
    name: str
    left_out: tuple[str, ...]


class Document(NamedTuple):
    """A text with newlines for line ends.

    Attributes:
        name: the path that it was read from, if any.
        text: its words.
        pages: for a PDF, the line of `text` on which each page starts, counting from 1.
        kind: which says how to find its structure.
        origin: its file, if it has one.
        folder: that which gave it, if one did.
    """

    name: str | None
    text: str
    pages: tuple[int, ...] = ()
    kind: str = PLAIN_KIND
    origin: Origin | None = None
    folder: Folder | None = None


def gather(sources: Iterable[Source | Document], encoding: str, leaving_out: Collection[Path] = ()) -> list[Document]:
    """A string is a text. A file is read once, however it is named. `leaving_out` are files that folders must skip."""
    documents: list[Document] = []
    size = 0
    seen = set[Path]()
    for source in sources:
        for document in _documents_of(source, encoding, seen, {path.resolve() for path in leaving_out}):
            size += len(document.text)
            require(
                size <= MAX_CHARACTERS_IN_ALL,
                f"With {document.name or 'these texts'}, there are more than {MAX_CHARACTERS_IN_ALL:,} characters to "
                "read at one time. Give fewer documents.",
            )
            documents.append(document)
    return documents


def _documents_of(source: Source | Document, encoding: str, seen: set[Path], unwanted: set[Path]) -> Iterator[Document]:
    if isinstance(source, Document):
        yield source
    elif isinstance(source, str):
        yield _from_string(source)
    elif (path := Path(source)).is_dir():
        yield from _read_folder(path, encoding, seen, unwanted)
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        yield read_file(path, encoding)


def _from_string(text: str) -> Document:
    if len(text) < 260 and len(text.split()) == 1 and text.lower().endswith(SUFFIXES):
        warnings.warn(f"{text!r} is read as a text. To read that file, pass `Path({text!r})`.", stacklevel=2)
    return Document(None, _with_newlines(text))


def _with_newlines(text: str) -> str:
    """A byte-order mark and other line ends would change the tokens."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey, or the bytes of a name that are no characters."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)


def read_file(path: Path, encoding: str) -> Document:
    """By its suffix. `encoding` is that of plain text and HTML, as in `encoding_of`."""
    name = printable(str(path))
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{name} does not exist. Name a file or a folder on this machine.")
    require(suffix not in UNREADABLE_SUFFIXES, f"{name} is not a kind that can be read. Save it as PDF, DOCX or text.")
    limit = MAX_MIB.get(suffix, MAX_TEXT_MIB)
    require(path.stat().st_size <= limit * 2**20, f"{name} is larger than {limit} MiB; split it.")
    with path.open("rb") as file:
        content = _all_of(file, name)
    if suffix == ".pdf":
        document = _from_pages(name, pdf_pages(content, name))
    elif suffix == ".docx":
        document = _with_text(name, docx_text(content, name))
    else:
        text = _decoded(content, name, encoding, is_html := suffix in HTML_SUFFIXES)
        document = _with_text(name, html_text(text, name) if is_html else text)
    origin = Origin(str(path.resolve()), _digest(content), encoding) if path.is_file() else None  # not a pipe's
    return document._replace(kind=KINDS.get(suffix, PLAIN_KIND), origin=origin)


def read_standard_input(encoding: str) -> Document:
    with open(sys.stdin.fileno(), "rb", closefd=False) as file:
        return _with_text("-", _decoded(_all_of(file, "Standard input"), "Standard input", encoding))


def _all_of(file: BinaryIO, name: str) -> bytes:
    content = file.read(MAX_TEXT_MIB * 2**20 + 1)
    require(len(content) <= MAX_TEXT_MIB * 2**20, f"{name} is larger than {MAX_TEXT_MIB} MiB; split it.")
    return content


def _decoded(content: bytes, name: str, encoding: str, is_html: bool = False) -> str:
    with decoding(name, OTHER_CURES):
        text = content.decode(encoding_of(content, encoding, is_html))
    require_no_nul(text, name, OTHER_CURES)
    return text


def has_text(text: str) -> bool:
    return any(letter.isprintable() and not letter.isspace() for letter in text)


def _with_text(name: str, text: str) -> Document:
    text = _with_newlines(text)
    require(has_text(text), f"{name} is empty; give a file with text in it.")
    return Document(name, text)


def _from_pages(name: str, pages: Sequence[str]) -> Document:
    texts = [_with_newlines(page).strip() for page in pages]
    cure = "Add its text with OCR, as by `ocrmypdf --skip-text IN OUT`."
    require(any(texts), f"{name} has no text, so it is probably a scan. {cure}")
    if blank := [f"page {number}" for number, text in enumerate(texts, 1) if not text]:
        warnings.warn(
            f"{name} has no text on {len(blank):,} of {len(texts):,} pages ({some_of(blank)}). Is one a scan? {cure}",
            stacklevel=2,
        )
    ended = [text and text + ("\n\n" if text[-1] in ".!?" else "\n") for text in texts]  # a sentence may run on
    starts = itertools.accumulate((text.count("\n") for text in ended[:-1]), initial=1)
    return Document(name, "".join(ended).rstrip(), tuple(starts))


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _read_folder(folder: Path, encoding: str, seen: set[Path], unwanted: set[Path]) -> Iterator[Document]:
    """Its documents at any depth, in the order of their paths. One that cannot be read does not stop the others."""
    found, skipped = _list_folder(folder, unwanted)
    if any(path.suffix.lower() in MAX_MIB for path in found):
        require_extractors()
    failed = []
    place = Folder(str(folder.resolve()), str(folder), tuple(map(str, unwanted)))
    for path in found:
        try:
            yield from (own._replace(folder=place) for own in _documents_of(path, encoding, seen, unwanted))
        except (ValueError, OSError) as error:
            warnings.warn(f"Skipped: {error}", stacklevel=2)
            failed.append(path)
    kinds = {**skipped, "that cannot be read": failed}
    counts = "; ".join(
        f"{len(paths):,} {kind} ({some_of([printable(str(path.relative_to(folder))) for path in sorted(paths)])})"
        for kind, paths in kinds.items()
        if paths
    )
    require(
        len(failed) < len(found),
        f"{folder} holds no document that can be read{counts and f', only {counts}'}. A folder gives its text, PDF, "
        "DOCX, HTML, tables, logs and code, by their suffixes; name other text files one by one.",
    )
    if counts:
        total = sum(map(len, kinds.values()))
        warnings.warn(f"Read {len(found) - len(failed):,} in {folder}, and skipped {total:,}: {counts}.", stacklevel=2)


def files_in(folder: Path) -> list[Path]:
    """Those that reading the folder would try."""
    return _list_folder(folder, set())[0]


def _list_folder(folder: Path, unwanted: set[Path]) -> tuple[list[Path], dict[str, list[Path]]]:
    """The files to read, and what is skipped, by the reason."""
    found: list[Path] = []
    skipped: dict[str, list[Path]] = {}
    waiting = [folder]
    count = 0
    while waiting:
        for path in waiting.pop().iterdir():
            count += 1
            require(count <= MAX_FILES, f"{folder} holds more than {MAX_FILES:,} files; name a folder inside it.")
            if reason := _reason_to_skip(path, unwanted):
                skipped.setdefault(reason, []).append(path)
            else:
                (waiting if path.is_dir() else found).append(path)
    return sorted(found), dict(sorted(skipped.items()))


def _reason_to_skip(path: Path, unwanted: set[Path]) -> str | None:
    if path.name.startswith((".", "~$")):  # Word keeps the second kind beside an open document
        return "hidden"
    if path.name in GENERATED_FOLDERS:
        return "generated folders"
    if os.path.isdir(path):
        can_be_entered = not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)
        return None if can_be_entered else "linked or locked folders"
    if (path.suffix.lower() not in KINDS and path.name.lower() not in BARE_NAMES) or not os.path.isfile(path):
        return "of other kinds"
    return "of this command's own" if path.resolve() in unwanted else None
