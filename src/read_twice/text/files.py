"""Turns texts, files and folders into named documents."""

import hashlib
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from w3lib.encoding import read_bom

from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.text.decoding import SURROGATE, decoding, encoding_of, require_no_nul
from read_twice.text.folders import SECRET_TEXT, SECRETS, list_folder
from read_twice.text.formats import escapes
from read_twice.text.formats.epub import epub_text
from read_twice.text.formats.html import html_text
from read_twice.text.formats.mail import mail_text
from read_twice.text.formats.notebook import notebook_text
from read_twice.text.formats.pdf import pdf_pages
from read_twice.text.formats.sheets import xlsx_text
from read_twice.text.formats.slides import pptx_slides
from read_twice.text.formats.word import docx_text
from read_twice.text.kinds import KINDS, PLAIN_KIND, kind_of, suffix_of

MAX_CHARACTERS_IN_ALL = 2**28  # of what is read at one time
ARCHIVES = {".docx": docx_text, ".xlsx": xlsx_text, ".xlsm": xlsx_text, ".epub": epub_text}
BINARY_SUFFIXES = (".pdf", ".pptx", *ARCHIVES)
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
MAIL_SUFFIXES = (".eml", ".mbox", ".mht", ".mhtml")
ESCAPED: dict[str, Callable[[str], str]] = {
    **dict.fromkeys((".json", ".jsonc", ".geojson"), escapes.json_text),
    **dict.fromkeys((".jsonl", ".ndjson"), escapes.json_lines_text),
    **dict.fromkeys((".xml", ".plist"), escapes.xml_text),
    **dict.fromkeys((".ics", ".vcf"), escapes.calendar_text),
    ".properties": escapes.properties_text,
}
MAX_MIB = dict.fromkeys(BINARY_SUFFIXES, 96) | dict.fromkeys(HTML_SUFFIXES, 32)  # of the kinds that the extra reads
MAX_TEXT_MIB = 256
LIBRARIES = ("pypdfium2", "docx2python", "markdownify", "lxml", "openpyxl", "pptx")  # of that extra
UNREADABLE_SUFFIXES = (".doc", ".odt", ".rtf", ".pages", ".ppt", ".odp", ".xls", ".ods", ".msg")
OTHER_CURES = (
    " In Python, that is `encoding`. A PDF or an office file needs its suffix, as in a name that ends in .pdf."
)
SNIFFED = 8192  # first bytes, among which a binary file has a NUL
LONGEST_NAME = 260  # characters

Source = str | os.PathLike[str]  # a text, or a file or folder


class Origin(NamedTuple):
    """The file that a document was read from, or a folder that was read whole.

    Attributes:
        path: absolute, with its links as the user gave them.
        digest: of a file's bytes.
        encoding: the one that the user gave.
        is_relative: whether the user gave a relative path, which then moves with a saved reader.
        is_named: false for a file that a folder gave, which must hold no secret.
    """

    path: str
    digest: str
    encoding: str
    is_relative: bool = False
    is_named: bool = True

    @classmethod
    def of(cls, path: Path, digest: str, encoding: str) -> "Origin":
        return cls(str(path.absolute()), digest, encoding, not path.is_absolute())


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Folder(NamedTuple):
    """One that was read whole: its name as given, its place, and the resolved paths that it had to leave out."""

    name: str
    origin: Origin
    left_out: tuple[str, ...]


class Document(NamedTuple):
    """A text with newlines for line ends.

    Attributes:
        name: the path that it was read from, if any.
        text: its words.
        pages: the line of `text` on which each page of a PDF, or each slide, starts, counting from 1.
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


class Unwanted(ValueError):
    """A folder's file is sound, and is no document. `reason` says so of several."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{printable(str(path))} is among the files {reason}. To read it all the same, name it.")
        self.reason = reason


def gather(sources: Iterable[Source | Document], encoding: str, leaving_out: Collection[Path] = ()) -> list[Document]:
    """A string is a text. A file is read once, however it is named. `leaving_out` are files that folders must skip."""
    documents: list[Document] = []
    size = 0
    seen = set[Path]()
    for source in sources:
        for document in _documents_of(source, encoding, seen, {str(path.resolve()) for path in leaving_out}):
            size += len(document.text)
            require(
                size <= MAX_CHARACTERS_IN_ALL,
                f"With {document.name or 'these texts'}, there are more than {MAX_CHARACTERS_IN_ALL:,} characters to "
                "read at one time. Give fewer documents.",
            )
            documents.append(document)
    return documents


def _documents_of(source: Source | Document, encoding: str, seen: set[Path], unwanted: set[str]) -> Iterator[Document]:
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
    """A file's name is neither read as a text, nor opened: the string may be a stranger's."""
    may_be_a_name = len(text) < LONGEST_NAME and "\n" not in text
    looks_like_one = may_be_a_name and len(text.split()) == 1 and suffix_of(text) in KINDS
    require(
        not (looks_like_one or (may_be_a_name and os.path.exists(text))),
        f"A string is a text, and {text!r:.300} is the name of a file or folder. To read that, pass "
        f"`Path({text!r:.300})`. To read these very words, end them with a newline.",
    )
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
    if not path.exists():
        raise FileNotFoundError(f"{name} does not exist. Name a file or a folder on this machine.")
    _require_readable(name, path.stat().st_size)
    with path.open("rb") as file:
        content = _all_of(file, name)
    origin = Origin.of(path, digest_of(content), encoding) if path.is_file() else None  # a pipe has none
    return read_content(name, content, encoding)._replace(origin=origin)


def _require_readable(name: str, size: int) -> None:
    suffix = suffix_of(name)
    require(
        suffix not in UNREADABLE_SUFFIXES,
        f"{name} is not a kind that can be read. Save it as PDF, DOCX, XLSX, PPTX, EML or text.",
    )
    limit = MAX_MIB.get(suffix, MAX_TEXT_MIB)
    require(size <= limit * 2**20, f"{name} is larger than {limit} MiB; split it.")


def read_content(name: str, content: bytes, encoding: str) -> Document:
    """The document that a file of this name and these bytes holds."""
    _require_readable(name, len(content))
    suffix = suffix_of(name)
    if suffix == ".pdf":
        document = _from_pages(name, pdf_pages(content, name))
    elif suffix == ".pptx":
        slides = [f"{_with_newlines(slide)}\n\n" for slide in pptx_slides(content, name)]
        document = _with_text(name, "".join(slides).rstrip())._replace(pages=_first_lines(slides))
    elif suffix in ARCHIVES:
        document = _with_text(name, ARCHIVES[suffix](content, name))
    elif suffix in MAIL_SUFFIXES:
        document = _with_text(name, mail_text(content, name, _attachment_text))
    else:
        text = _with_newlines(_decoded(content, name, encoding, suffix in HTML_SUFFIXES))
        document = _with_text(name, _as_meant(name, text))
    return document._replace(kind=kind_of(name))


def _as_meant(name: str, text: str) -> str:
    suffix = suffix_of(name)
    if suffix in HTML_SUFFIXES:
        return html_text(text, name)
    if suffix == ".ipynb":
        return notebook_text(text, name)
    return ESCAPED.get(suffix, escapes.without_colours)(text)


def _attachment_text(name: str, content: bytes) -> str:
    require(suffix_of(name) not in MAIL_SUFFIXES, "A mail that is attached as a file could nest without end.")
    return read_content(name, content, "utf-8").text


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
    text = SURROGATE.sub("\ufffd", _with_newlines(text))  # JSON and mails can spell half of a pair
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
    return Document(name, "".join(ended).rstrip(), _first_lines(ended))


def _first_lines(pages: Sequence[str]) -> tuple[int, ...]:
    return tuple(itertools.accumulate((text.count("\n") for text in pages[:-1]), initial=1))


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def read_from_folder(path: Path, encoding: str) -> Document:
    """As `read_file`, for one that nobody has named. It is `Unwanted` if it is not text, or holds a key."""
    suffix = suffix_of(path.name)
    with path.open("rb") as file:
        start = file.read(SNIFFED)
    is_wide = read_bom(start)[0] is not None or "\0" in "a".encode(encoding).decode("latin-1")
    if suffix in UNREADABLE_SUFFIXES or (suffix not in KINDS and b"\0" in start and not is_wide):
        raise Unwanted(path, "of other kinds")
    if not start:
        raise Unwanted(path, "that are empty")
    document = read_file(path, encoding)
    if SECRET_TEXT.search(document.text):
        raise Unwanted(path, SECRETS)
    return document._replace(origin=document.origin and document.origin._replace(is_named=False))


def _read_folder(folder: Path, encoding: str, seen: set[Path], unwanted: set[str]) -> Iterator[Document]:
    """Its documents at any depth, in the order of their paths. One that cannot be read does not stop the others."""
    found, skipped = list_folder(folder, unwanted)
    if any(suffix_of(path.name) in MAX_MIB for path in found):
        for library in LIBRARIES:
            needs(library, "documents")
    place = Folder(str(folder), Origin.of(folder, "", encoding), tuple(unwanted))
    count = 0
    for path in found:
        try:
            if path.resolve() not in seen:
                yield read_from_folder(path, encoding)._replace(folder=place)
            seen.add(path.resolve())
            count += 1
        except Unwanted as error:
            skipped.setdefault(error.reason, []).append(path)
        except (ValueError, OSError) as error:
            warnings.warn(f"Skipped: {error}", stacklevel=2)
            skipped.setdefault("that cannot be read", []).append(path)
    counts = "; ".join(
        f"{len(paths):,} {reason} ({some_of([printable(str(path.relative_to(folder))) for path in sorted(paths)])})"
        for reason, paths in sorted(skipped.items())
    )
    require(
        count,
        f"{folder} holds no document that can be read{counts and f', only {counts}'}. To read a file that a folder "
        "skips, name it.",
    )
    if counts:
        total = sum(map(len, skipped.values()))
        warnings.warn(f"Read {count:,} in {folder}, and skipped {total:,}: {counts}.", stacklevel=2)
