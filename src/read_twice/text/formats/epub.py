"""An EPUB book as Markdown. Its chapters are web pages."""

import posixpath
from urllib.parse import unquote

from read_twice.support.checks import require
from read_twice.text.decoding import encoding_of
from read_twice.text.formats.archives import opened_archive, xml_tree
from read_twice.text.formats.html import html_text


def epub_text(content: bytes, name: str) -> str:
    """Its title and authors, and then its chapters in reading order."""
    with opened_archive(content, name) as archive:
        require("META-INF/rights.xml" not in archive.namelist(), "it is protected by DRM")
        root = xml_tree(archive.read("META-INF/container.xml")).find(".//{*}rootfile").get("full-path")
        package = xml_tree(archive.read(root))
        places = {item.get("id"): unquote(item.get("href")) for item in package.iter("{*}item")}
        in_order = dict.fromkeys(places[item.get("idref")] for item in package.iter("{*}itemref"))
        blocks = [f"Title: {title.text}" for title in package.iter("{*}title")]
        blocks += [f"Author: {author.text}" for author in package.iter("{*}creator")]
        for place in in_order:
            page = archive.read(posixpath.normpath(posixpath.join(posixpath.dirname(root), place)))
            markup = page.decode(encoding_of(page, "utf-8", is_html=True))
            blocks.append(html_text(markup[max(0, markup.find("<body")) :], place).strip())
    return "\n\n".join(blocks)
