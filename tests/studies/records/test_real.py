"""The questions that are asked about real records."""

import pytest

from read_twice.studies.records.real import (
    HEADER,
    JSON_STRING,
    SETTING,
    UNSEEN_KIND,
    questions_about,
    real_records,
)


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("Name: owl\nTag: a\nTag: b\nAbout: goes\n on\nBy: Zoë\nLong: " + "x" * 41, HEADER, {"Name": "owl"}),
        (
            "[Unit]\nAfter=a.target\n# Note=no\nType = idle\nExec=a \\\n b",
            SETTING,
            {"After": "a.target", "Type": "idle"},
        ),
        ('{\n  "name": "owl",\n  "type": "a",\n  "repo": {\n    "type": "git"\n  }\n}', JSON_STRING, {"name": "owl"}),
    ],
)
def test_only_a_short_whole_value_of_a_single_name_is_asked_for(text, line, expected):
    assert {asked.field: asked.answer for asked in questions_about(text, line)} == expected


def test_a_long_record_is_cut_after_a_whole_line():
    assert questions_about("A: 1\nB: 22\nC: 333", HEADER, length=13) == [
        ("A: 1\nB: 22", "A", "1"),
        ("A: 1\nB: 22", "B", "22"),
    ]


def test_no_record_is_in_both_halves():
    development = set(real_records("Python packages", for_development=True))
    test = set(real_records("Python packages"))
    assert development
    assert test
    assert development.isdisjoint(test)
    assert real_records(UNSEEN_KIND, for_development=True) == []
