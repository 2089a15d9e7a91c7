"""Each format is read as it is meant, and a folder gives what is text and no secret."""

import datetime
import io
import json
from email.message import EmailMessage
from pathlib import Path

import pytest
from document_helpers import docx_of, paragraph, pdf, zipped

from read_twice.text.files import gather, read_content
from read_twice.text.formats import archives

openpyxl, pptx = map(pytest.importorskip, ("openpyxl", "pptx"))


def text_of(name, content):
    return read_content(name, content.encode() if isinstance(content, str) else content, "utf-8").text


def saved(document):
    document.save(content := io.BytesIO())
    return content.getvalue()


def test_a_docx_is_read_as_word_shows_it():
    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    body = (
        '<w:p><w:pPr><w:pStyle w:val="berschrift2"/></w:pPr><w:r><w:t>Frist</w:t></w:r></w:p>'
        "<w:p><w:r><w:t>10</w:t><w:noBreakHyphen/><w:t>15 days</w:t></w:r></w:p>"
        "<w:p><w:moveFrom><w:r><w:t>Moved</w:t></w:r></w:moveFrom><w:moveTo><w:r><w:t>Moved</w:t></w:r></w:moveTo></w:p>"
        '<w:p><w:r><mc:AlternateContent xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006">'
        f"<mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent></w:r></w:p>"
    )
    styles = '<w:style w:styleId="berschrift2"><w:name w:val="heading 2"/></w:style>'
    assert text_of("a.docx", docx_of(body, styles=styles)) == "## Frist\n\n10-15 days\n\nMoved\n\nBoxed"


def test_a_sheet_keeps_every_number():
    book = openpyxl.Workbook()
    values = [0.125, 1234.5678, 123, datetime.date(2024, 9, 3), "=A4*2", 0.1 + 0.2]
    for row in (["Budget"], [], list("abcdef"), values):
        book.active.append(row)
    for cell, form in zip(book.active[4], ("0%", '"£"#,##0.00', "00000"), strict=False):
        cell.number_format = form
    lines = text_of("a.xlsx", saved(book)).split("\n")
    assert lines[:5] == ["# Sheet", "", "Budget", "", "| a | b | c | d | e | f |"]
    assert lines[-1] == "| 12.5% | £1234.5678 | 00123 | 2024-09-03 | =A4*2 | 0.3 |"


def test_a_slide_is_a_page_with_its_notes():
    deck = pptx.Presentation()
    for title in ("One", "Two"):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text = title
    slide.placeholders[1].text = "10"
    raised = slide.placeholders[1].text_frame.paragraphs[0].add_run()
    raised.text = "6"
    raised.font._element.set("baseline", "30000")
    slide.notes_slide.notes_text_frame.text = "Say it."
    assert read_content("a.pptx", saved(deck), "utf-8")[1:3] == ("# One\n\n# Two\n\n10^6\n\nSay it.", (1, 3))


def test_a_book_is_read_in_the_order_of_its_spine():
    items = '<item id="a" href="a%201.xhtml"/><item id="b" href="b.xhtml"/><itemref idref="b"/><itemref idref="a"/>'
    parts = {
        "META-INF/container.xml": '<container><rootfile full-path="x/book.opf"/></container>',
        "x/book.opf": f"<package>{items}</package>",
        "x/a 1.xhtml": "<html><body><p>10<sup>6</sup></p></body></html>",
        "x/b.xhtml": "<html><body><h1>Café</h1></body></html>",
    }
    assert text_of("a.epub", zipped(parts)) == "# Café\n\n10^6"


@pytest.mark.parametrize("suffix", ["docx", "xlsx", "pptx", "epub"])
def test_an_archive_that_is_too_large_or_damaged_is_refused(suffix, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED", 2**20)
    for content, cause in ((zipped({"a.xml": "0" * 2**21}), "over 1 MiB"), (b"PK", "")):
        with pytest.raises(ValueError, match=f"a.{suffix} cannot be read.*{cause}"):
            text_of(f"a.{suffix}", content)


@pytest.mark.parametrize("encoding", ["base64", "quoted-printable"])
def test_a_mail_is_decoded_with_its_attachments(encoding):
    mail = EmailMessage()
    mail["Subject"] = "Café"
    mail.set_content("It costs £2,340.", cte=encoding, charset="cp1252")
    mail.add_alternative("<p>It costs £2,340.</p>", subtype="html")
    mail.add_attachment(pdf("Ten days."), maintype="application", subtype="pdf", filename="terms.pdf")
    expected = "# Subject: Café\n\nIt costs £2,340.\n\n## Attachment: terms.pdf\n\nTen days."
    assert text_of("a.eml", bytes(mail)) == expected


def test_a_notebook_is_its_cells_and_what_they_printed():
    outputs = [
        {"output_type": "stream", "text": ["41.7\n"]},
        {"output_type": "display_data", "data": {"image/png": "A"}},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Café"]},
        {"cell_type": "code", "source": "f()", "outputs": outputs},
    ]
    assert text_of("a.ipynb", json.dumps({"cells": cells})) == "# Café\n\n```\nf()\nOutput: 41.7\n```"


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        (
            "a.json",
            r'{"a":[{"b":1.10,"b":"\u00a3"}],"c":1e400}',
            '{\n  "a": [\n    {"b": 1.10, "b": "£"}\n  ]\n  "c": 1e400\n}',
        ),
        ("a.json", '// note\r\n{"a": "\\ud83d\\ude00\\n\\\\u00a3"}', '// note\n{"a": "😀 \\u00a3"}'),
        ("a.jsonl", r'{"a": "\u00a3"}', '{"a": "£"}'),
        ("a.xml", "<a>&#163;2 &amp;lt;</a>", "<a>£2 &lt;</a>"),
        ("a.ics", "NOTE:2\\,3\r\n 40", "NOTE:2,340"),
        ("a.log", "\x1b[31m500\x1b[0m", "500"),
    ],
)
def test_escapes_are_undone(name, written, meant):
    assert text_of(name, written) == meant


def test_a_pdfs_sentences_survive_columns_that_are_drawn_row_by_row_and_its_table_stays():
    left = ["The tenant pays the agent a fee of", "120 pounds for each visit to the flat in", "Leeds that is missed."]
    right = ["Pets are allowed with the consent of", "the landlord, who may ask for up to", "300 pounds as a deposit."]
    rows = [*zip(left, right, strict=True), ("", ""), ("", ""), ("Kettle", "14.50"), ("Lamp", "9.99")]
    page = "\n".join(f"{one}) Tj 250 0 Td ({other}) Tj -250 0 Td (" for one, other in rows)
    lines = text_of("a.pdf", pdf(page)).split("\n")
    assert (lines[:2], lines[-2:]) == ([" ".join(left), " ".join(right)], ["Kettle 14.50", "Lamp 9.99"])


def test_a_folder_gives_all_text_but_secrets_and_what_git_ignores(tmp_path):
    wanted = ["Dockerfile", "README.Debian", "a/keep.tmp", "app.log.1", "rows.jsonl"]
    others = {
        "../.git/HEAD": "", "../.gitignore": "*.tmp\n/f/out/\n", "a/.gitignore": "\ufeff!keep.tmp\r\n", "b.tmp": "B.",
        "out/c.txt": "C.", "id_rsa": "D.", "secrets.yaml": "E.", "photo": "\0",
        "notes.txt": f"-----BEGIN {'PRIVATE'} KEY-----\n{'A' * 64}",
    }  # fmt: skip
    for name, text in (dict.fromkeys(wanted, "Text.") | others).items():
        (tmp_path / "f" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "f" / name).write_text(text, "utf-8")
    with pytest.warns(UserWarning, match=r"2 that \.gitignore names.*3 that hold secrets"):
        found = gather([tmp_path / "f"], "utf-8")
    assert [Path(own.name).relative_to(tmp_path / "f").as_posix() for own in found] == wanted
    assert len(gather([tmp_path / "f/out", tmp_path / "f/notes.txt"], "utf-8")) == 2
