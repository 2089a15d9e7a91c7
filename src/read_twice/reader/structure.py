"""The roles of a document's lines, where its kind says more than the cues in selection/outline.py would."""

import csv

from markdown_it import MarkdownIt

from read_twice.data.documents import CODE_KIND, LOG_KIND, MARKDOWN_KIND, TABLE_KIND
from read_twice.selection.outline import (
    CODE,
    HEADER,
    ITEM,
    LIKE_A_HEADING,
    LONGEST_QUESTION,
    ROW,
    SKIPPED,
    WRAPPED,
    Roles,
)

SEPARATORS = ",;\t|"
LINES_ABOVE_A_HEADER = 20


def roles_of(text: str, kind: str) -> Roles | None:
    """None for plain text."""
    if kind == MARKDOWN_KIND:
        return _in_markdown(text)
    if kind == TABLE_KIND:
        return _in_a_table(text.split("\n"))
    if kind in (CODE_KIND, LOG_KIND):
        return dict.fromkeys(range(text.count("\n") + 1), CODE if kind == CODE_KIND else ITEM)
    return None


def _in_markdown(text: str) -> Roles:
    roles: dict[int, int] = {}
    lines, is_header = text.split("\n"), False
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
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in start))
    filled = [sum(map(bool, map(str.strip, line.split(separator)))) for line in start]
    header = next(number for number, count in enumerate(filled) if 2 * count > max(filled) or not max(filled))
    roles, reader = dict.fromkeys(range(header, len(lines)), WRAPPED), csv.reader(lines[header:], delimiter=separator)
    done = 0
    try:
        for cells in reader:
            roles[header + done] = (ROW if done else HEADER) if any(map(str.strip, cells)) else SKIPPED
            done = reader.line_num
    except csv.Error:  # a quote that is never closed
        roles |= dict.fromkeys(range(header + done, len(lines)), ROW)
    return roles
