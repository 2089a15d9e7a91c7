"""Files in another encoding, through both readers that share the checks."""

import pytest

from read_twice.cli.options import read_text
from read_twice.text.records import read_records


def read_record(name, encoding):
    ((_, record),) = read_records(name, ["text"], encoding)
    return record["text"]


@pytest.mark.parametrize("read", [read_text, read_record])
@pytest.mark.parametrize(("text", "encoding", "fault"), [("Café", "cp1252", "not UTF-8"), ("Cafe", "utf-16-le", "NUL")])
def test_the_error_names_the_file_and_a_cure_that_works(read, text, encoding, fault, tmp_path):
    path = tmp_path / "menu.txt"
    path.write_text(text, encoding)
    with pytest.raises(ValueError, match=rf"menu\.txt.*{fault}.*--encoding"):
        read(str(path), "utf-8-sig")
    assert read(str(path), encoding) == text
