"""Puts a printed page's lines in reading order, and joins those that were only wrapped.

PDFium gives the lines as they were drawn, which is right for a table, and wrong for columns that are drawn row by row.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

GUTTER = 0.8  # of a line's height: the narrowest gap between columns, or between a table's cells
FEWEST_LINES, FEWEST_WORDS = 2, 3  # of a column of prose, and of its usual line
CONTINUING = 0.25  # of such a column's lines are seen to go on with a sentence, at least
LONGEST_COLUMN = 200  # lines
FULL = 0.85  # of its neighbours' width, a wrapped line would take with the next word
NEIGHBOURS = 3  # lines on each side
WIDEST_SPACING = 2.2  # heights, from one line of a paragraph to the next
ENDS_SENTENCE = re.compile(r"[.!?:\u3002][\"')\u201d\u2019]*$")
BULLET = re.compile(r"[-*\u2022\u25aa\u25cf\u2013]")
PAGE_NUMBER = re.compile(r"(page )?\d+( of \d+| ?/ ?\d+)?", re.IGNORECASE)
ITEM_NUMBER = re.compile(r"\(?\d{1,3}(\.\d+)*[.)]|\(?[a-z]\)")


class PrintedWord(NamedTuple):
    """Its place is in points from the page's lower left corner."""

    text: str
    left: float
    right: float
    foot: float
    height: float


PrintedLine = list[PrintedWord]


def page_text(lines: Sequence[PrintedLine], is_upright: bool) -> str:
    if not is_upright:
        return "\n".join(" ".join(word.text for word in line) for line in lines)
    ordered = list(_in_reading_order(lines))
    has_a_list = sum(bool(ITEM_NUMBER.fullmatch(line[0].text)) for line in ordered) > 1
    parts = []
    for number, line in enumerate(ordered):
        parts.append(" ".join(word.text for word in line))
        is_wrapped = number + 1 < len(ordered) and _is_wrapped(ordered, number, has_a_list)
        if is_wrapped and line[-1].text.endswith("-"):  # the break stays in a word that it may have cut
            parts.append("\n" if ordered[number + 1][0].text[0].islower() else "")
        else:
            parts.append(" " if is_wrapped else "\n")
    return "".join(parts).strip()


def _gaps(line: PrintedLine) -> Iterator[tuple[float, float]]:
    pairs = itertools.pairwise(line)
    return ((one.right, other.left) for one, other in pairs if other.left - one.right >= GUTTER * one.height)


def _in_reading_order(lines: Sequence[PrintedLine]) -> Iterator[PrintedLine]:
    start = 0
    while start < len(lines):
        count, columns = _columns(lines[start : start + LONGEST_COLUMN])
        for column in columns:
            yield from _in_reading_order(column)
        if not columns:
            yield lines[start]
        start += count


def _columns(lines: Sequence[PrintedLine]) -> tuple[int, list[list[PrintedLine]]]:
    """How many first lines have a gutter with prose on both sides, and those two sides. Or else 1, and none."""
    first = [*lines[0], *lines[1]] if lines[1:] and lines[1][0].left > lines[0][-1].right else lines[0]
    for low, high in itertools.islice(_gaps(first), 2):
        count = 0
        for above, line in itertools.pairwise([lines[0], *lines]):
            is_set_apart = above[0].foot - line[0].foot > WIDEST_SPACING * line[0].height
            if is_set_apart and any(_gaps(line)) and not _has_long_stretches([line]):  # a table begins
                break
            high = min([high, *(word.left for word in line if low < word.left and word.right > high)])
            low = max([low, *(word.right for word in line if word.left < high)])
            if high - low < GUTTER * line[0].height:
                break
            count += 1
            middle = (low + high) / 2
        if count < FEWEST_LINES:
            continue
        left = [own for line in lines[:count] if (own := [word for word in line if word.left < middle])]
        right = [own for line in lines[:count] if (own := [word for word in line if word.left >= middle])]
        if _is_prose(left) and _is_prose(right):
            return count, [left, right]
    return 1, []


def _is_prose(lines: Sequence[PrintedLine]) -> bool:
    """A table's cells are shorter, and do not go on from one row to the next."""
    continuing = sum(_is_cut_off(above) or line[0].text[0].islower() for above, line in itertools.pairwise(lines))
    return len(lines) >= FEWEST_LINES and _has_long_stretches(lines) and continuing >= CONTINUING * len(lines)


def _has_long_stretches(lines: Sequence[PrintedLine]) -> bool:
    words = sum(word.text[0].isalpha() for line in lines for word in line)
    return words >= FEWEST_WORDS * sum(1 + len(list(_gaps(line))) for line in lines)


def _is_cut_off(line: PrintedLine) -> bool:
    """As after "of" or "the"."""
    last = line[-1].text
    return last.islower() and last.isalpha() and len(last) <= 3


def _is_wrapped(lines: Sequence[PrintedLine], number: int, has_a_list: bool) -> bool:
    """Whether a line's sentence goes on in the next, whose first word had no room in it."""
    line, following = lines[number : number + 2]
    last = line[-1]
    first = following[0]
    is_an_item = BULLET.fullmatch(first.text) or (has_a_list and ITEM_NUMBER.fullmatch(first.text))
    are_fields = all(any(word.text.endswith(":") for word in own[:3]) for own in (line, following))
    is_in_a_table = any(high - low > 2 * last.height for own in (line, following) for low, high in _gaps(own[1:]))
    if len(line) < FEWEST_WORDS or ENDS_SENTENCE.search(last.text) or is_an_item or are_fields or is_in_a_table:
        return False
    if PAGE_NUMBER.fullmatch(" ".join(word.text for word in following)):
        return False
    is_below = 0 < last.foot - first.foot <= WIDEST_SPACING * last.height and first.left < last.left
    opens_a_column = first.foot > last.foot and first.left > last.right
    is_same_type = abs(first.height - last.height) <= 0.15 * last.height
    near = lines[max(0, number - NEIGHBOURS) : number + NEIGHBOURS + 1]
    is_alike = [abs(own[0].height - last.height) <= 0.15 * last.height and own[0].left < last.right for own in near]
    margin = max([last.right, *(own[-1].right for own in itertools.compress(near, is_alike))])
    is_full = last.right + first.right - first.left - line[0].left >= FULL * (margin - line[0].left)
    return (is_below or opens_a_column) and is_same_type and (is_full or _is_cut_off(line))
