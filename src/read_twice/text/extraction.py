"""The text of PDF, DOCX and HTML files. The libraries are given bytes, so they open no other file or address."""

import ctypes
import html
import io
import re
import threading
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from html.parser import HTMLParser
from typing import Any

from read_twice.support.checks import require
from read_twice.support.dependencies import needs

_PDFIUM = threading.Lock()  # it may serve only one thread at a time
BROKEN_WORD = (2, 0xFFFE)  # PDFium's codes for a hyphen at a line's end, whose line break it drops
RAISED = 0.2  # of a character's height, by which a superscript stands above the one before it
MARGIN_LINES = 2  # at a page's top and at its foot, which may be running heads


def pdf_pages(content: bytes, name: str) -> list[str]:
    pdfium = needs("pypdfium2", "documents")
    require(
        b"%PDF-" in content[:1024] and b"%%EOF" in content.rstrip(b"\0 \r\n")[-4096:],  # PDFium might read a part
        f"{name} is truncated or is not a PDF. Copy or download it again.",
    )
    try:
        with _PDFIUM, closing(pdfium.PdfDocument(content)) as document:
            document.init_forms()
            return _without_running_heads([_page_text(pdfium.raw, document, page) for page in document])
    except pdfium.PdfiumError as error:
        if "password" in str(error):
            raise ValueError(
                f"{name} is encrypted. Make a copy without the password: `qpdf --decrypt --password=PASSWORD IN OUT`."
            ) from None
        raise ValueError(
            f"{name} cannot be read ({error}). If it is damaged, copy it again; otherwise save it as plain text."
        ) from None


def _page_text(raw: Any, document: Any, page: Any) -> str:
    with closing(page), closing(page.get_textpage()) as text:
        codes = [raw.FPDFText_GetUnicode(text.raw, index) for index in range(text.count_chars())]
        letters = ["-\n" if code in BROKEN_WORD else chr(code) if 0 < code < 0x110000 else "" for code in codes]
        _mark_superscripts(text, letters)
        for box, value in _fields(raw, document, page):
            if (label_end := _label_of(box, text, letters)) is None:
                letters.append(f"\n{value}")
            else:
                letters[label_end] += f" {value}"
    joined = "".join(letters).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return "\n".join(line.rstrip() for line in joined.splitlines()).strip()


def _mark_superscripts(text: Any, letters: list[str]) -> None:
    """Those after a digit, with a ^. PDFium takes the way back down for a new line, which is undone here."""
    for index in range(1, len(letters)):
        if letters[index - 1][-1:].isdigit() and (letters[index].isdigit() or letters[index] in ("-", "\u2212")):
            (_, foot, _, top), (_, own_foot, _, own_top) = (text.get_charbox(n, loose=True) for n in (index - 1, index))
            if own_foot - foot > RAISED * (top - foot) and own_top - own_foot < top - foot:
                letters[index] = f"^{letters[index]}"
                end = next((n for n in range(index + 1, len(letters)) if not letters[n].isdigit()), len(letters))
                is_broken = letters[end : end + 2] == ["\r", "\n"] and end + 2 < len(letters)
                if is_broken and abs(text.get_charbox(end + 2, loose=True)[1] - foot) < RAISED * (top - foot):
                    letters[end : end + 2] = "", ""


def _fields(raw: Any, document: Any, page: Any) -> Iterator[tuple[Any, str]]:
    """The box and the value of each field that was filled in."""
    for index in range(raw.FPDFPage_GetAnnotCount(page.raw) if document.formenv else 0):
        field = raw.FPDFPage_GetAnnot(page.raw, index)
        form = document.formenv.raw
        box = raw.FS_RECTF()
        size = raw.FPDFAnnot_GetFormFieldValue(form, field, None, 0)
        buffer = ctypes.create_string_buffer(size)
        raw.FPDFAnnot_GetFormFieldValue(form, field, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
        value = buffer.raw[:-2].decode("utf-16-le", "replace")
        if raw.FPDFAnnot_GetFormFieldType(form, field) in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            value = ""  # their labels stand on either side, so a tick could land on the wrong one
        raw.FPDFAnnot_GetRect(field, box)
        raw.FPDFPage_CloseAnnot(field)
        if value.strip():
            yield box, value.strip()


def _label_of(box: Any, text: Any, letters: Sequence[str]) -> int | None:
    """The last character of a field's label: the nearest to its left, or else the last just above it."""
    places = {index: text.get_charbox(index) for index in range(text.count_chars()) if letters[index].strip()}
    low, high = sorted((box.bottom, box.top))
    beside = [n for n, (left, foot, _, top) in places.items() if left < box.left and low <= (foot + top) / 2 <= high]
    above = [
        n
        for n, (left, foot, right, _) in places.items()
        if right > box.left and left < box.right and 0 <= foot - high < 14
    ]
    return max(beside or above, key=lambda index: places[index][0], default=None)


def _without_running_heads(pages: list[str]) -> list[str]:
    """Lines that stand at the edge of most pages, alike but for the page's own number, stay only on the first."""

    def pattern(line: str, number: int) -> str:
        return re.sub(rf"(?<![\d.,]){number}(?![\d.,]\d|\d)", "#", line, count=1)

    split = [page.split("\n") for page in pages]
    edges = [
        {form for line in (*lines[:MARGIN_LINES], *lines[-MARGIN_LINES:]) for form in (line, pattern(line, number))}
        for number, lines in enumerate(split, 1)
    ]
    counts = Counter(form for own in edges for form in own)
    running = {form for form, count in counts.items() if form and count >= 3 and 2 * count > len(pages)}
    kept = []
    seen = list[str]()
    for number, lines in enumerate(split, 1):
        for end in (0, -1) * MARGIN_LINES:
            if len(lines) > 1 and running & {lines[end], pattern(lines[end], number)}:
                line = lines.pop(end)
                seen += [line] * (number == 1)
        kept.append("\n".join(lines))
    return ["\n".join([*seen, kept[0]]), *kept[1:]] if kept else []


LIBRARIES = ("pypdfium2", "docx2python", "markdownify", "lxml")
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of the container in which Word keeps an encrypted document, or an old .doc
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
MAX_UNPACKED = 2**28  # bytes of a DOCX's XML
LIST_LABEL = re.compile(r"(\t*)(?:(\w+)\)|--)\t")  # as docx2python writes Word's automatic numbers and bullets
NOTE = re.compile(r"----(?:foot|end)note(\d+)----|^(?:foot|end)note(\d+)\)\t")
PICTURE = re.compile(r"----(?:media/\S*|Image alt text---->.*?<)-*")

MAX_NESTING = 80  # of HTML elements that need an end tag
NEEDS_NO_END_TAG = {
    "area", "base", "body", "br", "caption", "col", "colgroup", "dd", "dt", "embed", "head", "hr", "html", "img",
    "input", "li", "link", "meta", "optgroup", "option", "p", "param", "rp", "rt", "source", "tbody", "td", "tfoot",
    "th", "thead", "tr", "track", "wbr",
}  # fmt: skip
NEVER_ENDED = ["embed", "rp", "rt", "source", "track", "wbr"]  # by lxml, which would put all that follows inside
INLINE_MARKUP = ["a", "b", "em", "i", "img", "strong"]  # their text is kept


def require_extractors() -> None:
    for library in LIBRARIES:
        needs(library, "documents")


def html_text(markup: str, name: str) -> str:
    """Without scripts, styles, pictures and the targets of links. Ten to the sixth is 10^6."""
    require_extractors()
    _NestingCheck(name).feed(markup)
    page = needs("bs4", "documents").BeautifulSoup(markup, "lxml", huge_tree=True)
    for tag in page.find_all(["sup", "sub"]):
        tag.insert(0, "^" if tag.name == "sup" else "_")
    for tag in page.find_all(NEVER_ENDED):
        tag.unwrap()
    converter = needs("markdownify", "documents").MarkdownConverter(
        strip=INLINE_MARKUP,
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        wrap=True,
        wrap_width=None,  # so a paragraph is one line
    )
    try:
        return converter.convert_soup(page)
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply. Print the page to a PDF, or save it as plain text.") from None


def docx_text(content: bytes, name: str) -> str:
    """Its body, then its notes, headers and footers."""
    require_extractors()
    require(
        not content.startswith(OLE_SIGNATURE),
        f"{name} is encrypted, or is an old .doc. Open it in Word, and save a copy as DOCX without a password.",
    )
    try:
        with needs("docx2python", "documents").docx2python(_repacked(content), html=True) as found:
            parts = found.body_pars, found.footnotes_pars, found.endnotes_pars, found.header_pars, found.footer_pars
            numbers: list[str] = []
            blocks = [block for part in parts for table in part for block in _blocks(table, numbers)]
    except (zipfile.BadZipFile, SyntaxError, LookupError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} cannot be read ({error}). If it is damaged, copy it again; otherwise save it as plain text."
        ) from None
    return "\n\n".join(filter(str.strip, blocks))


def _repacked(content: bytes) -> io.BytesIO:
    """Only its XML, with a prefix that docx2python expects. Word always declares it, and other programs may not."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(packed, "w") as target:
        parts = [part for part in source.infolist() if part.filename.endswith((".xml", ".rels"))]
        require(
            sum(part.file_size for part in parts) <= MAX_UNPACKED, f"it holds over {MAX_UNPACKED >> 20} MiB of text"
        )
        for part in parts:
            xml = source.read(part)
            declared = b"" if b"xmlns:r=" in xml else f' xmlns:r="{RELATIONSHIPS}"'.encode()
            target.writestr(part.filename, xml.replace(b" xmlns:w=", declared + b" xmlns:w=", 1))
    return packed


def _blocks(table: list[list[list[Any]]], numbers: list[str]) -> Iterator[str]:
    """docx2python gives all text as tables of rows of cells of paragraphs, and that outside a table as one cell."""
    rows = [[[_paragraph(each, numbers) for each in cell] for cell in row] for row in table]
    if any(len(row) > 1 for row in rows):
        lines = [
            f"| {' | '.join(' '.join(' '.join(cell).split()).replace('|', '/') for cell in row)} |" for row in rows
        ]
        yield "\n".join([lines[0], "| --- " * len(rows[0]) + "|", *lines[1:]])
    else:
        yield from (text for row in rows for cell in row for text in cell)


def _paragraph(paragraph: Any, numbers: list[str]) -> str:
    """`numbers` are the latest label at each level of a list, from which a clause gets its 2.1."""
    marked = "".join(paragraph.run_strings).replace("<sup>", "^").replace("<sub>", "_")
    text = PICTURE.sub("", html.unescape(re.sub(r"<[^<>]*>", "", PICTURE.sub("", marked))))
    text = NOTE.sub(lambda note: f"[^{note[1]}]" if note[1] else f"[^{note[2]}]: ", text)
    if paragraph.list_position[0] is not None and (found := LIST_LABEL.match(text)):
        level = len(found[1])
        numbers[level:] = [found[2] or ""]
        is_a_clause = len(numbers) == level + 1 and all(map(str.isdecimal, numbers))
        label = "-" if not found[2] else f"{'.'.join(numbers) if is_a_clause else found[2]}."
        text = f"{'   ' * level}{label} {text[found.end() :]}"
    heading = re.fullmatch(r"heading ?([1-6])|title", paragraph.style, re.IGNORECASE)
    return f"{'#' * int(heading[1] or 1)} {text.strip()}" if heading and text.strip() else text.rstrip()


class _NestingCheck(HTMLParser):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.open = list[str]()

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        if tag not in NEEDS_NO_END_TAG:
            self.open.append(tag)
        if len(self.open) > MAX_NESTING:
            raise ValueError(
                f"{self.name}:{self.getpos()[0]}: more than {MAX_NESTING} elements are open here, such as <{tag}>. "
                "Print the page to a PDF, or save it as plain text."
            )

    def handle_endtag(self, tag: str) -> None:
        while tag in self.open and self.open.pop() != tag:
            pass
