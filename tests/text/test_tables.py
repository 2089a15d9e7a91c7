"""Quotation marks and separators in tables."""

import gzip

import pytest

from read_twice.text.records import read_records


def rows(path, text):
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return [tuple(record.values()) for _, record in read_records(str(path), ["prompt"])]


@pytest.mark.parametrize("name", ["a.tsv", "a.tsv.gz"])
@pytest.mark.parametrize("prompts", [('"Hi there', 'say 5"', '"c"'), ('"Hi" she said', "b"), ("a", '"open')])
def test_a_tsv_that_quotes_nothing_keeps_its_rows_and_its_marks(name, prompts, tmp_path):
    with pytest.warns(UserWarning, match=r"a.tsv(.gz)?:\d has a quotation mark"):
        found = rows(tmp_path / name, "\ufeffprompt\tcompletion\n" + "".join(f"{text}\tyes\n" for text in prompts))
    assert found == [(text, "yes") for text in prompts]


def test_a_tsv_that_quotes_its_cells_may_hold_indented_lines(tmp_path):
    assert rows(tmp_path / "a.tsv", 'prompt\tcompletion\n"5"""\t"if a:\n\tb"\n') == [('5"', "if a:\n\tb")]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.tsv", 'prompt\tb\n"a\tb\nc"\td\n"e\nf"\tg\n'), ("a.csv", 'prompt,b\n"a,b\nc,d\n')],
)
def test_an_open_quotation_mark_is_otherwise_refused_by_line(name, text, tmp_path):
    with pytest.raises(ValueError, match=f"{name}:2: .*quotation mark"):
        rows(tmp_path / name, text)


def test_a_tsv_of_one_column_may_hold_commas(tmp_path):
    assert rows(tmp_path / "a.tsv", "prompt\nWell, who?\n") == [("Well, who?",)]
