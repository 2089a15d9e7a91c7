"""The text of DOCX and HTML files, as Markdown. The libraries are given bytes, so they open nothing."""

import html
import io
import re
import zipfile
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any

from read_twice.support.checks import require
from read_twice.support.optional import needs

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
        self.name, self.open = name, list[str]()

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
