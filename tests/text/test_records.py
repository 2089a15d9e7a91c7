"""Records from files and data sets."""

import gzip

import pytest
from training_helpers import TEXTS, write_jsonl

from read_twice.text import records as record_module
from read_twice.text.records import read_records


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff\r\n{"Prompt": "é, a;", "COMPLETION": "b\\nc"}\r\n\r\n'),
        ("a.JSON", '[\n  {\n "prompt": "é, a;",\n "completion": "b\\nc"\n }\n]\n'),
        ("a.json", '{"prompt": "é, a;", "completion": "b\\nc"}\n'),
        ("a.csv", 'prompt,completion\n"é, a;","b\nc"\n'),
        ("a.csv", '\ufeffMy data;\r\n\r\n Prompt ;Completion\r\n;\r\n"é, a;";"b\r\nc"\r\n'),
        ("a.csv", 'prompt, completion\n"é, a;", "b\nc"\n'),
        ("a.tsv.gz", 'prompt\tcompletion\né, a;\t"b\nc"'),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith("gz") else content.encode())
    found = [record for _, record in read_records(str(tmp_path / name), ["prompt"])]
    assert found == [{"prompt": "é, a;", "completion": "b\nc"}]


def test_data_sets_are_read_through_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(TEXTS[:2]).to_parquet(tmp_path / "train.parquet")
    for source in (tmp_path, tmp_path / "train.parquet"):
        assert list(read_records(str(source), ["text"]))[1] == (f"{source}, row 2", TEXTS[1])


def test_one_file_of_a_hub_data_set_is_read_line_by_line(tmp_path, monkeypatch):
    files = {("me/set", "data/a.jsonl", "dataset"): write_jsonl(tmp_path / "a.jsonl", [{"x": 1}, {"x": []}])}
    monkeypatch.setattr(record_module, "hf_hub_download", lambda *names, repo_type: files[(*names, repo_type)])
    assert [record for _, record in read_records("hf://datasets/me/set/data/a.jsonl", ())] == [{"x": 1}, {"x": []}]
