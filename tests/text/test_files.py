"""Files and folders as documents."""

import sys
from pathlib import Path

import pytest
from document_helpers import docx, docx_of, pdf

from read_twice.text import files as files_module
from read_twice.text import folders
from read_twice.text.files import Document, gather
from read_twice.text.formats.html import MAX_NESTING
from read_twice.text.questions import read_question_list

pytest.importorskip("pypdfium2")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def read(name, content, encoding="utf-8-sig"):
    (document,) = gather([written(name, content)], encoding)
    return document


def test_a_pdf_knows_its_pages_and_names_those_without_text():
    with pytest.warns(UserWarning, match=r"no text on 1 of 3 pages \(page 2\).*ocrmypdf"):
        found = read("A.PDF", pdf("Café rules.\nWe open at nine.", "", "We close at six."))
    assert found[:3] == ("A.PDF", "Café rules.\nWe open at nine.\n\nWe close at six.", (1, 4, 4))


def test_a_docx_keeps_its_footnotes():
    text = read("a.docx", docx("Use a_b * 2.", "Café &amp; tea.", footnote="Only on Sundays.")).text
    assert text.startswith("Use a_b * 2.\n\nCafé & tea.")
    assert "Only on Sundays." in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_html_loses_its_markup_and_none_of_its_words(encoding):
    page = (
        f'<html><head><meta charset="{encoding}"><style>p {{}}</style><script>var a = "<b>";</script></head><body>'
        '<form><p>Café &amp; <a href="x.html">tea</a> <b>now</b>.<img src="a.png"></p></form><div>Bare.</div>'
    )
    assert read("a.htm", page.encode(encoding), encoding).text.strip() == "Café & tea now.\n\nBare."


def test_no_number_changes_in_html_or_docx():
    assert read("a.html", "<p>10<sup>6</sup> R&amp;D<details><p>Folded</p></details>").text.split() == [
        "10^6",
        "R&D",
        "Folded",
    ]
    raised = '<w:r><w:t>10</w:t></w:r><w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>6</w:t></w:r>'
    clause = (
        '<w:p><w:pPr><w:numPr><w:ilvl w:val="{}"/><w:numId w:val="1"/></w:numPr></w:pPr><w:r><w:t>Go</w:t></w:r></w:p>'
    )
    body = f"{clause.format(0)}<w:p>{raised}</w:p>{clause.format(0)}{clause.format(1)}"
    assert read("a.docx", docx_of(body)).text.split("\n\n") == ["1. Go", "10^6", "2. Go", "   2.1. Go"]


def test_a_pdf_keeps_a_sentence_across_pages_and_a_superscript_apart():
    bodies = ["The key is kept", "in the lobby.", "Rated 10) Tj /F 7 Tf 4 Ts (6) Tj /F 11 Tf 0 Ts ( times."]
    found = read("a.pdf", pdf(*(f"Handbook\n{body}\nPage {n} of 3" for n, body in enumerate(bodies, 1))))
    assert found.text == "Handbook\nPage 1 of 3\nThe key is kept\nin the lobby.\n\nRated 10^6 times."


def test_a_forms_value_follows_its_label():
    field = "<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V (Saltholme) /Rect [180 596 400 612] >>"
    assert read("a.pdf", pdf("Home port:\nSkipper:", field=field)).text == "Home port: Saltholme\nSkipper:"


@pytest.mark.parametrize("given", ["cp1252", "utf-16"])
def test_one_encoding_garbles_no_other_file(given):
    for name, encoding in (("a.txt", "utf-8"), ("b.txt", "utf-16"), ("c.txt", "utf-8-sig"), ("d.txt", given)):
        assert read(name, "Café?".encode(encoding), given).text == "Café?"
        assert read_question_list(name, given) == [{"question": "Café?"}]
    assert read("a.html", '<meta charset="koi8-r"><p>Чай'.encode("koi8-r"), given).text.strip() == "Чай"


@pytest.mark.parametrize(
    "markup",
    [
        "<div>" * MAX_NESTING + "word",
        "<table><tbody><tr><td>" * (MAX_NESTING // 2) + "word",
        "<ul><li><p>" * MAX_NESTING + "word",
        "<p><font>word" * MAX_NESTING,
        "<p>word<br/>" * 500,
        "<div><p>word</p><table><tr><td><P class=a>word</td><td>word</td></tr></table>word</div>" + "<P>word" * 500,
        "<table><tr>" + "<th>word" * 500,
        "<ruby>" + "word<rt>word" * 500,
        "<select>" + "<option>word" * 500,
        "word<hr><img src=a><wbr><input>" * 500,
        "<ul>" + "<li>word" * 500,
        "<dl>" + "<dt>word<dd>word" * 500,
        "<table>" + "<tr><td>word<td>word" * 500,
    ],
    ids=lambda markup: markup[:16],
)
def test_html_is_whole_up_to_its_limit_of_nesting(markup):
    assert read("a.html", markup).text.count("word") == markup.count("word")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", pdf("", ""), "probably a scan.*ocrmypdf"),
        ("a.pdf", pdf("Secret.", locked=True), "encrypted.*qpdf"),
        ("a.pdf", pdf("One.", "Two.")[:-300], "truncated"),
        ("a.pdf", b"%PDF-1.4 nothing %%EOF", "cannot be read"),
        ("a.docx", docx("One.")[:200], "cannot be read"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted.*without a password"),
        ("a.html", "<script>draw()</script>", "empty"),
        ("a.html", "\n" + "<div>" * 5000, ":2: more than 80 elements"),
        ("a.html", "<p>Café".encode("cp1252"), "--encoding"),
        ("a.odt", b"PK", "Save it as PDF"),
        ("a.download", pdf("Café."), r"ends in \.pdf"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_its_cure(name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_without_the_extra_nothing_is_skipped_for_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert read("folder/a.txt", "One.").text == "One."
    for source in (written("folder/b.pdf", pdf("Two.")), Path("folder")):
        with pytest.raises(ValueError, match=r"pip install 'read-twice\[documents\]'"):
            gather([source], "utf-8")


def test_a_folder_gives_its_documents_in_order_and_counts_the_rest():
    files = {"b.txt": "B.", "a/deep.MD": "A.", "c.docx": docx("C."), "scan.pdf": pdf(""), "q.txt": "Why?"}
    for name, content in (files | {"photo.png": b"\x89\0", ".git/x.txt": "X.", "~$c.docx": "lock"}).items():
        written(f"f/{name}", content)
    Path("f/loop").symlink_to(".")
    with pytest.warns(UserWarning) as caught:
        found = gather([Path("f"), "A text.", Path("f/a/../b.txt")], "utf-8", leaving_out=[Path("f/q.txt")])
    assert [document.name for document in found] == ["f/a/deep.MD", "f/b.txt", "f/c.docx", None]
    assert str(caught[0].message).startswith("Skipped: f/scan.pdf has no text")
    assert str(caught[1].message) == (
        "Read 3 in f, and skipped 6: 2 hidden (.git, ~$c.docx); 1 linked or locked folders (loop); 1 of other kinds "
        "(photo.png); 1 of this command's own (q.txt); 1 that cannot be read (scan.pdf)."
    )
    with pytest.raises(ValueError, match=r"holds no document that can be read, only 1 of other kinds \(a\.o\)"):
        gather([written("code/a.o", "\0").parent], "utf-8")


@pytest.mark.parametrize("name", ["a.txt", "my notes", "absent.pdf"])
def test_a_string_that_names_a_file_is_refused_and_the_cure_works(name):
    written("a.txt", "One."), written("my notes/b", "Two.")
    with pytest.raises(ValueError, match=r"pass `Path\("):
        gather([name], "utf-8")
    assert gather([f"{name}\n"], "utf-8") == [Document(None, f"{name}\n")]


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_FILES", 1, "than 1 files"), ("MAX_CHARACTERS_IN_ALL", 7, "With f/b.txt"), ("MAX_TEXT_MIB", 0, "holds no")],
)
@pytest.mark.filterwarnings("ignore:Skipped.*larger than 0 MiB")
def test_limits(limit, value, message, monkeypatch):
    written("f/a.txt", "One."), written("f/b.txt", "Two.")
    monkeypatch.setattr(folders if limit == "MAX_FILES" else files_module, limit, value)
    with pytest.raises(ValueError, match=message):
        gather([Path("f")], "utf-8")
