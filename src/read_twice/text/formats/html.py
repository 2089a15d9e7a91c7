"""A web page as Markdown, by markdownify."""

from html.parser import HTMLParser
from typing import Any

from read_twice.support.dependencies import needs

MAX_NESTING = 80  # of HTML elements that need an end tag
NEEDS_NO_END_TAG = {
    "area", "base", "body", "br", "caption", "col", "colgroup", "dd", "dt", "embed", "head", "hr", "html", "img",
    "input", "li", "link", "meta", "optgroup", "option", "p", "param", "rp", "rt", "source", "tbody", "td", "tfoot",
    "th", "thead", "tr", "track", "wbr",
}  # fmt: skip
NEVER_ENDED = ["embed", "rp", "rt", "source", "track", "wbr"]  # by lxml, which would put all that follows inside
INLINE_MARKUP = ["a", "b", "em", "i", "img", "strong"]  # their text is kept


def html_text(markup: str, name: str) -> str:
    """Without scripts, styles, pictures and the targets of links. Ten to the sixth is 10^6."""
    needs("lxml", "documents")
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
