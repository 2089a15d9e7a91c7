"""Finds a text's blocks, and which stand under which: headings, tables, lists, and whatever is indented.

Each line has a role. A parser may give them, and otherwise a few cues do, which need only the tokens' traits.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from markdown_it import MarkdownIt

from read_twice.documents.units import NO_PARENT, Token, Unit, ends_paragraph, split_sentences
from read_twice.text.formats.grids import LINES_ABOVE_A_HEADER, header_among
from read_twice.text.kinds import CODE_KIND, CONFIG_KIND, JSON_KIND, LOG_KIND, MARKDOWN_KIND, TABLE_KIND

# The role of a line. A heading's is its level, from 1.
TEXT, ITEM, CODE, HEADER, ROW, WRAPPED, SKIPPED = range(0, -7, -1)  # WRAPPED goes on with the line before
LIKE_A_HEADING = 7  # the level of a short line that stands alone
LONGEST_HEADING, LONGEST_QUESTION = 72, 120  # characters

MARKED_HEADING = re.compile(r"(#{1,6}) +\S")
UNDERLINE = re.compile(r"([=\-~^*+])\1{2,}")
TABLE_RULE = re.compile(r"[|+][-=:+| ]{3,}")
BULLET = re.compile(r"([-*+\u2022\u25aa\u25cf]|\(?\d{1,3}[.)]|\(\w{1,3}\)|\w\))\s+\S")
CELL_BORDERS = (re.compile(r"\|"), re.compile(r"\S\t+(?=\S)"), re.compile(r"[,;](?! |$)"))
NUMBER = re.compile(r"\W{0,2}\d[\d.,:/%-]*")

Roles = Mapping[int, int]  # by the line's number, counting from 0


class Line(NamedTuple):
    """`start` is its first token that is not blank, or for a blank line the next line's."""

    start: int
    indent: int
    text: str


class TextBlock(NamedTuple):
    """A paragraph, an item, a row, a heading or a line of code: the tokens from `start` to `end`."""

    start: int
    end: int
    role: int
    indent: int
    leads_in: bool  # it ends with a colon


def lines_of(tokens: Sequence[Token], span: range) -> list[Line]:
    texts = "".join(token.text for token in tokens[span.start : span.stop]).split("\n")
    starts = [span.start]
    is_open = True
    for place in span:
        token = tokens[place]
        if is_open and not token.is_blank:
            starts[-1] = place
            is_open = False
        if token.newlines:
            starts += [place + 1] * token.newlines
            is_open = True
    indents = (len(wide := text.expandtabs()) - len(wide.lstrip()) for text in texts)
    return [Line(*fields) for fields in zip(starts, indents, map(str.strip, texts), strict=False)]


def guess_roles(lines: Iterable[str]) -> dict[int, int]:
    texts = [*map(str.strip, lines), "", ""]
    roles = dict[int, int]()
    underlines = list[str]()
    is_fenced = False
    for number, text in enumerate(texts[:-2]):
        if not text or number in roles:
            continue
        if is_fenced or text.startswith("```"):
            roles[number], is_fenced = CODE, is_fenced != text.startswith("```")
        elif marked := MARKED_HEADING.match(text):
            roles[number] = len(marked[1])
        elif UNDERLINE.fullmatch(text):
            roles[number] = SKIPPED
        elif UNDERLINE.fullmatch(under := texts[number + 1]) and len(text) <= 2 * len(under) + 8:
            underlines += [under[0]] * (under[0] not in underlines)
            roles[number] = 1 + underlines.index(under[0])
        elif BULLET.match(text):
            roles[number] = ITEM
        elif rows := _table_at(texts, number):
            roles |= {row: SKIPPED if TABLE_RULE.fullmatch(texts[row]) else ROW for row in rows} | {number: HEADER}
        elif _stands_alone(texts, number):
            roles[number] = LIKE_A_HEADING
    return roles


def _table_at(texts: Sequence[str], first: int) -> range:
    """The lines of a table whose header is this one. Without borders, its rows have numbers and its header has none."""

    def as_far_as(is_row: "re.Pattern[str] | None") -> range:
        last = first + 1
        while texts[last] and (_has_numbers(texts[last]) if is_row is None else is_row.search(texts[last])):
            last += 1
        return range(first, last)

    for border in CELL_BORDERS:
        cells = [len(border.findall(text)) for text in texts[first : first + 3]]
        if min(cells) >= 2 and max(cells) <= 2 * cells[0] and not TABLE_RULE.fullmatch(texts[first]):
            return as_far_as(border)
    names = texts[first].split()
    is_a_header = len(names) >= 3 and all(name[0].isupper() and name[-1] not in ".:," for name in names)
    return rows if is_a_header and len(rows := as_far_as(None)) > 3 else range(0)


def _has_numbers(text: str) -> bool:
    cells = text.split()
    return 4 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) >= len(cells)


def _stands_alone(texts: Sequence[str], number: int) -> bool:
    """A short line between paragraphs that is no sentence, or else a question."""
    before = texts[number - 1]
    text = texts[number]
    after = texts[number + 1]
    is_in_a_paragraph = (before and before[-1] not in ".!?") or (after[:1].islower() and not text.isupper())
    if is_in_a_paragraph or text[0].islower() or not text[0].isalnum():
        return False
    if text[-1] in "?\uff1f":
        return len(text) <= LONGEST_QUESTION and not (before and after)
    is_a_name = len(text) <= LONGEST_HEADING and (text[-1].isalnum() or text[-1] == ")") and ": " not in text
    return is_a_name and (not (after or before) or 4 * len(text) <= 3 * len(after) or text.isupper())


def _blocks(lines: Sequence[Line], roles: Roles, end: int) -> Iterator[TextBlock]:
    begun: list[tuple[Line, int, Line]] = []  # each block's first line, role and last line
    is_open = False
    for number, line in enumerate(lines):
        role = roles.get(number, TEXT)
        if not line.text:
            is_open = False
            continue
        first, own, last = begun[-1] if begun else (line, SKIPPED, line)
        is_wrapped = own == ITEM or (own == TEXT and (line.indent <= first.indent or last is not first))
        if begun and (role == WRAPPED or line.start <= first.start or (role == TEXT and is_open and is_wrapped)):
            begun[-1] = first, own, line
        else:
            begun.append((line, role, line))
        is_open = True
    ends = [*(first.start for first, _, _ in begun[1:]), end]
    for (first, role, last), stop in zip(begun, ends, strict=False):
        if role != SKIPPED and first.start < stop:
            yield TextBlock(first.start, stop, role, first.indent, last.text.endswith(":"))


class _Open(NamedTuple):
    """A unit that later blocks may stand under. `takes` are the roles that it introduces at its own indent."""

    start: int
    block: TextBlock
    takes: tuple[int, ...] = ()

    def holds(self, block: TextBlock) -> bool:
        own = self.block
        if own.role == HEADER:
            return block.role == ROW
        if 0 < own.role < LIKE_A_HEADING:
            return not 0 < block.role <= own.role
        if 0 < block.role < LIKE_A_HEADING:
            return False
        if own.role == LIKE_A_HEADING:
            return block.indent > own.indent or (block.indent == own.indent and block.role != LIKE_A_HEADING)
        return block.indent > own.indent or (block.indent == own.indent and block.role in self.takes)


def split_units(
    tokens: Sequence[Token], span: range, longest: int, roles: Roles | None = None, root: int = NO_PARENT
) -> list[Unit]:
    """The span's units of up to `longest` tokens, each with its parent. `root` is that of those that have no other."""
    lines = lines_of(tokens, span)
    blocks = list(_blocks(lines, guess_roles(line.text for line in lines) if roles is None else roles, span.stop))
    units: list[Unit] = []
    above: list[_Open] = []
    for block, following in itertools.pairwise([*blocks, None]):
        assert block is not None
        while above and not above[-1].holds(block):
            above.pop()
        parent = above[-1].start if above else root
        is_one_thing = block.role not in (TEXT, ITEM)
        found = split_sentences(tokens, range(block.start, block.end), longest, is_one_sentence=is_one_thing)
        own = [unit._replace(parent=parent) for unit in found]
        if following is not None:  # lines of code run on as a paragraph's sentences do
            is_code = block.role == following.role == CODE
            own[-1] = own[-1]._replace(runs_on=is_code and not ends_paragraph(tokens, own[-1]))
        if block.role in (HEADER, ROW):  # a long one is kept whole, since its columns count from its start
            own[1:] = (unit._replace(parent=before.start) for before, unit in itertools.pairwise(own))
        if (opened := _opened(block, following, own)) is not None:
            above.append(opened)
            own = [unit._replace(binds=unit.start == opened.start and block.role != HEADER) for unit in own]
        elif block.role == ROW and own[1:]:
            own[0] = own[0]._replace(binds=True)
        units += own
    return units


def _opened(block: TextBlock, following: TextBlock | None, own: Sequence[Unit]) -> _Open | None:
    if following is None or block.role == ROW:
        return None
    if block.role > 0 or block.role == HEADER:
        return _Open(own[-1 if block.role == HEADER else 0].start, block)
    if block.leads_in and block.role == TEXT and following.role in (ITEM, CODE, HEADER):
        return _Open(own[-1].start, block, (following.role, ROW))
    if following.indent > block.indent:
        return _Open(own[-1 if block.leads_in and block.role != CODE else 0].start, block)
    return None


SEPARATORS = "\t;,|"
RECORD = re.compile(r"\s*\{.*\},?")
SECTION = re.compile(r"\[\[?[^\]\[=,]+\]\]?\s*([#;].*)?")


def roles_of(text: str, kind: str) -> Roles:
    lines = text.split("\n")
    if kind == MARKDOWN_KIND:
        return _in_markdown(text)
    if kind == TABLE_KIND:
        return _in_a_table(lines)
    if kind == CONFIG_KIND:
        return {number: 1 if SECTION.fullmatch(line) else CODE for number, line in enumerate(lines)}
    if kind == JSON_KIND:  # a record on a line of its own stands alone, as a row does
        return {number: ROW if RECORD.fullmatch(line) else CODE for number, line in enumerate(lines)}
    if kind in (CODE_KIND, LOG_KIND):
        return dict.fromkeys(range(len(lines)), ITEM if kind == LOG_KIND else CODE)
    return guess_roles(lines)


def separator_of(lines: Sequence[str]) -> str:
    """The one that most lines have. Of several, that which they have equally often, unlike a decimal comma."""

    def fitness(mark: str) -> tuple[int, int]:
        counts = [line.count(mark) for line in lines if mark in line]
        return len(counts), max(map(counts.count, counts), default=0)

    return max(SEPARATORS, key=fitness)


def _in_markdown(text: str) -> Roles:
    roles: dict[int, int] = {}
    lines = text.split("\n")
    is_header = False
    for token in MarkdownIt("commonmark").enable("table").disable("inline").parse(text):
        is_header = token.type == "thead_open" or (is_header and token.type != "thead_close")
        if token.map is None:
            continue
        first, end = token.map
        if token.type == "heading_open":
            roles |= dict.fromkeys(range(first, end), WRAPPED) | ({} if "#" in token.markup else {end - 1: SKIPPED})
            roles[first] = int(token.tag[1])
        elif token.type == "tr_open":
            roles |= {first: HEADER, first + 1: SKIPPED} if is_header else {first: ROW}
        elif token.type in ("fence", "code_block"):
            roles |= dict.fromkeys(range(first, end), CODE)
        elif token.type in ("list_item_open", "hr"):
            roles[first] = SKIPPED if token.type == "hr" else ITEM
        elif (
            token.type == "paragraph_open"
            and end == first + 1
            and len(line := lines[first].strip()) <= LONGEST_QUESTION
        ):
            is_bold = line.startswith("**") and line.endswith("**") and line.count("**") == 2
            if is_bold or line.endswith("?"):
                roles.setdefault(first, LIKE_A_HEADING)
    return roles


def _in_a_table(lines: list[str]) -> Roles:
    """The header is the first line that has most of the columns, and a quoted cell may go on for several lines."""
    start = lines[:LINES_ABOVE_A_HEADER]
    separator = separator_of(start)
    header = header_among([sum(bool(cell.strip('" ')) for cell in line.split(separator)) for line in start])
    roles = dict.fromkeys(range(header, len(lines)), WRAPPED)
    reader = csv.reader(lines[header:], delimiter=separator)
    done = 0
    try:
        for cells in reader:
            roles[header + done] = (ROW if done else HEADER) if any(map(str.strip, cells)) else SKIPPED
            done = reader.line_num
    except csv.Error:  # a quote that is never closed
        roles |= dict.fromkeys(range(header + done, len(lines)), ROW)
    return roles
