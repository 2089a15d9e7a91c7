"""The smallest valid PDF and DOCX files."""

import io
import zipfile

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PACKAGE = "http://schemas.openxmlformats.org/package/2006"
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<01> <01>]"


def pdf(*pages, locked=False, field=None):
    """Each page is a text, with a line of print for each of its lines. A form's `field` is on each."""
    last = f"[{4 + 2 * len(pages)} 0 R]"
    form, annotations = (f"/AcroForm << /Fields {last} >>", f"/Annots {last}") if field else ("", "")
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 600 800] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for page in pages:
        stream = "BT /F 11 Tf 14 TL 72 600 Td " + " ".join(f"({line}) Tj T*" for line in page.splitlines()) + " ET"
        resources = "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} {annotations} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    objects += [field] if field else []
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {LOCK * locked} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + trailer).encode("cp1252")


def docx(*paragraphs, footnote=None):
    """A footnote belongs to the last paragraph."""

    mark = '<w:r><w:footnoteReference w:id="2"/></w:r>' if footnote else ""
    return docx_of("".join(map(paragraph, paragraphs[:-1])) + paragraph(paragraphs[-1], mark), footnote)


def paragraph(text, more=""):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r>{more}</w:p>"


def docx_of(body, footnote=None, styles=""):
    """Without a footnote it has list 1, of two decimal levels."""

    def relation(kind, target):
        entry = f'<Relationship Id="r1" Type="{RELATIONS}/{kind}" Target="{target}"/>'
        return f'<Relationships xmlns="{PACKAGE}/relationships">{entry}</Relationships>'

    kind = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
    parts = {
        "[Content_Types].xml": f'<Types xmlns="{PACKAGE}/content-types">'
        f'<Override PartName="/word/document.xml" ContentType="{kind}"/></Types>',
        "_rels/.rels": relation("officeDocument", "word/document.xml"),
        "word/document.xml": f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>',
    }
    if footnote:
        note = f'<w:footnote w:id="2">{paragraph(footnote)}</w:footnote>'
        parts["word/footnotes.xml"] = f'<w:footnotes xmlns:w="{WORD}">{note}</w:footnotes>'
        parts["word/_rels/document.xml.rels"] = relation("footnotes", "footnotes.xml")
    else:
        levels = "".join(f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="decimal"/></w:lvl>' for n in (0, 1))
        lists = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        lists += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
        parts["word/numbering.xml"] = f'<w:numbering xmlns:w="{WORD}">{lists}</w:numbering>'
        parts["word/_rels/document.xml.rels"] = relation("numbering", "numbering.xml")
    return zipped(parts | {"word/styles.xml": f'<w:styles xmlns:w="{WORD}">{styles}</w:styles>'})


def zipped(parts):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return content.getvalue()
