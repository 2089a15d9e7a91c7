"""The text of PDF, DOCX and HTML files, through the library xberg. It is given bytes, so it opens nothing."""

import asyncio
import re
import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from typing import Any

from read_twice.support.checks import require
from read_twice.support.optional import needs

PDF, HTML = "application/pdf", "text/html"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of the container in which Word keeps an encrypted document, or an old .doc

MAX_NESTING = 80  # of HTML elements that need an end tag
# xberg drops what lies deeper than this without a word, and a much higher value overflows its stack.
XBERG_DEPTH = 4 * MAX_NESTING + 16
NEEDS_NO_END_TAG = {
    "area", "base", "body", "br", "caption", "col", "colgroup", "dd", "dt", "embed", "head", "hr", "html", "img",
    "input", "li", "link", "meta", "optgroup", "option", "p", "param", "rp", "rt", "source", "tbody", "td", "tfoot",
    "th", "thead", "tr", "track", "wbr",
}  # fmt: skip
ENDED_BY_THE_NEXT = ("p", "th", "rt", "option")  # in a browser; xberg would put the next one inside
INLINE_MARKUP = ["a", "b", "em", "i", "strong"]  # their text is kept


def require_extractor() -> Any:
    return needs("xberg", "documents")


def pdf_pages(content: bytes, name: str) -> list[str]:
    require(
        b"%PDF-" in content[:1024] and b"%%EOF" in content.rstrip(b"\0 \r\n")[-4096:],  # xberg would read a part
        f"{name} is truncated or is not a PDF. Copy or download it again.",
    )
    found = _extract(content, PDF, name, pages=require_extractor().PageConfig(extract_pages=True))
    texts = {page.page_number: page.content for page in found.pages or ()}
    return [texts.get(number, "") for number in range(1, max(texts, default=0) + 1)]


def docx_text(content: bytes, name: str) -> str:
    """As Markdown, which keeps headings, lists and tables apart."""
    require(
        not content.startswith(OLE_SIGNATURE),
        f"{name} is encrypted, or is an old .doc. Open it in Word, and save a copy as DOCX without a password.",
    )
    return _extract(content, DOCX, name, output_format="markdown").content


def html_text(markup: str, name: str) -> str:
    """As Markdown, without scripts, styles, pictures and the targets of links."""
    xberg = require_extractor()
    _NestingCheck(name).feed(markup)
    options = xberg.ConversionOptions(
        preprocessing=xberg.PreprocessingOptions(enabled=False),  # it would drop forms, which can hold a whole page
        strip_tags=INLINE_MARKUP,
        skip_images=True,
        extract_metadata=False,
        compact_tables=True,
        max_depth=XBERG_DEPTH,
    )
    composed = unicodedata.normalize("NFC", markup)  # separate accents make xberg fall back on a rendering with gaps
    return _extract(
        _with_end_tags(composed).encode(), HTML, name, output_format="markdown", html_options=options
    ).content


def _with_end_tags(markup: str) -> str:
    for tag in ENDED_BY_THE_NEXT:
        start, end = (re.compile(rf"<{slash}{tag}(?=[\s>])", re.IGNORECASE) for slash in ("", "/"))
        if len(start.findall(markup)) > len(end.findall(markup)):
            markup = start.sub(f"</{tag}><{tag}", markup)
    return markup


def _extract(content: bytes, mime_type: str, name: str, **options: Any) -> Any:
    xberg = require_extractor()
    source = xberg.ExtractInput(kind="bytes", bytes=content, mime_type=mime_type)
    # OCR would download its models, and the cache would keep a copy of the document.
    config = xberg.ExtractionConfig(disable_ocr=True, use_cache=False, escape_markdown=False, **options)
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop, as a notebook's is
            found = thread.submit(asyncio.run, xberg.extract(source, config)).result().results[0]
    except (RuntimeError, ValueError) as error:
        if "password" in str(error):
            raise ValueError(
                f"{name} is encrypted. Make a copy without the password: `qpdf --decrypt --password=PASSWORD IN OUT`."
            ) from None
        raise ValueError(
            f"{name} cannot be read ({error}). If it is damaged, copy it again; otherwise save it as plain text."
        ) from None
    if remarks := found.processing_warnings:
        warnings.warn(f"{name} may not have been read whole: {remarks[0].message}", stacklevel=2)
    return found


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
