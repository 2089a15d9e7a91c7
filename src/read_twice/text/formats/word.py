"""A DOCX as Markdown, by docx2python."""

import html
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from read_twice.support.dependencies import needs
from read_twice.text.formats.archives import opened_archive, xml_tree
from read_twice.text.formats.grids import markdown_table

RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
LIST_LABEL = re.compile(r"(\t*)(?:(\w+)\)|--)\t")  # as docx2python writes Word's automatic numbers and bullets
NOTE = re.compile(r"----(?:foot|end)note(\d+)----|^(?:foot|end)note(\d+)\)\t")
HEADING_STYLE = re.compile(r"heading ?([1-6])|title", re.IGNORECASE)
PICTURE = re.compile(r"----(?:media/\S*|Image alt text---->.*?<)-*")


def docx_text(content: bytes, name: str) -> str:
    """Its body, then its notes, headers and footers."""
    library = needs("docx2python", "documents")
    with opened_archive(content, name) as archive, library.docx2python(_repacked(archive), html=True) as found:
        parts = found.body_pars, found.footnotes_pars, found.endnotes_pars, found.header_pars, found.footer_pars
        numbers: list[str] = []
        blocks = [block for part in parts for table in part for block in _blocks(table, numbers)]
    return "\n\n".join(filter(str.strip, blocks))


def _repacked(source: zipfile.ZipFile) -> io.BytesIO:
    """Only its XML, with a prefix that docx2python expects. Word always declares it, and other programs may not."""
    headings = _heading_styles(source)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as target:
        for part in (name for name in source.namelist() if name.endswith((".xml", ".rels"))):
            xml = source.read(part)
            if b" xmlns:w=" in xml:
                declared = b"" if b"xmlns:r=" in xml else f' xmlns:r="{RELATIONSHIPS}"'.encode()
                xml = _as_displayed(xml.replace(b" xmlns:w=", declared + b" xmlns:w=", 1), headings)
            target.writestr(part, xml)
    return packed


def _heading_styles(source: zipfile.ZipFile) -> dict[str, str]:
    """The English name of each heading's style, by its id. Word translates the ids, and not the names."""
    if "word/styles.xml" not in source.namelist():
        return {}
    headings = {}
    for style in xml_tree(source.read("word/styles.xml")).iterfind("{*}style"):
        space = style.tag.removesuffix("style")
        name, level = (style.find(path) for path in ("{*}name", "{*}pPr/{*}outlineLvl"))
        if name is not None and HEADING_STYLE.fullmatch(name.get(f"{space}val", "")):
            headings[style.get(f"{space}styleId")] = name.get(f"{space}val")
        elif level is not None and level.get(f"{space}val") in tuple("012345"):
            headings[style.get(f"{space}styleId")] = f"heading {int(level.get(f'{space}val')) + 1}"
    return headings


def _as_displayed(xml: bytes, headings: dict[str, str]) -> bytes:
    """Without a moved text's old place or a text box's second copy, and with each hyphen as a character."""
    etree = needs("lxml.etree", "documents")
    tree = xml_tree(xml)
    etree.strip_elements(tree, "{*}moveFrom", "{*}del", "{*}Fallback", with_tail=False)
    for hyphen in list(tree.iter("{*}noBreakHyphen")):
        hyphen.tag = hyphen.tag.replace("noBreakHyphen", "t")
        hyphen.text = "-"
    for style in tree.iter("{*}pStyle"):
        style.attrib.update({key: headings.get(value, value) for key, value in style.items()})
    return etree.tostring(tree, encoding="utf-8")


def _blocks(table: list[list[list[Any]]], numbers: list[str]) -> Iterator[str]:
    """docx2python gives all text as tables of rows of cells of paragraphs, and that outside a table as one cell."""
    rows = [[[_paragraph(each, numbers) for each in cell] for cell in row] for row in table]
    if any(len(row) > 1 for row in rows):
        yield markdown_table([[" ".join(cell) for cell in row] for row in rows])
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
    heading = HEADING_STYLE.fullmatch(paragraph.style)
    return f"{'#' * int(heading[1] or 1)} {text.strip()}" if heading and text.strip() else text.rstrip()
