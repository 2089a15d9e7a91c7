"""The text of a PDF's pages, by PDFium."""

import ctypes
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.text.formats.page_layout import PrintedLine, PrintedWord, page_text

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
        unlabelled = []
        for box, value in _fields(raw, document, page):
            if (label_end := _label_of(box, text, letters)) is None:
                unlabelled.append(value)
            else:
                letters[label_end] += f" {value}"
        joined = page_text(_printed_lines(text, letters), is_upright=not page.get_rotation())
    return "\n".join([joined, *unlabelled]).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").strip()


def _printed_lines(text: Any, letters: Sequence[str]) -> list[PrintedLine]:
    lines: list[PrintedLine] = [[]]
    begun: list[int] = []
    for index, letter in enumerate(itertools.chain(letters, ["\n"])):
        if letter.strip():
            begun.append(index)
        if begun and letter[-1:].isspace():
            left, foot, _, top = text.get_charbox(begun[0], loose=True)
            right = text.get_charbox(begun[-1], loose=True)[2]
            lines[-1].append(PrintedWord("".join(letters[n] for n in begun).strip(), left, right, foot, top - foot))
            begun = []
        if letter.endswith("\n"):
            lines.append([])
    return [line for line in lines if line]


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
