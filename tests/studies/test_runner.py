"""The studies' runner."""

import pytest

from read_twice.studies.runner import Runner


def test_a_run_resumes_after_a_torn_line_and_refuses_other_settings(tmp_path):
    seen = []

    def work(batch):
        seen.extend(batch)
        return [{"square": number**2} for number in batch]

    jobs = {f"n{number}": number for number in range(5)}
    first = Runner(tmp_path, {"model": "a"}).collect("squares", jobs, work, 2)
    assert [row["square"] for row in first] == [0, 1, 4, 9, 16]
    lines = (tmp_path / "predictions.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "predictions.jsonl").write_text("".join(lines[:2]) + lines[2][:9])
    (tmp_path / "predictions.part-1.jsonl").write_text(lines[3])  # left by another process
    seen.clear()
    assert Runner(tmp_path, {"model": "a"}).collect("squares", jobs, work, 2) == first
    assert seen == [2, 4]
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"predictions.jsonl", "settings.json"}
    with pytest.raises(ValueError, match="model was 'a', not 'b'"):
        Runner(tmp_path, {"model": "b"})


def test_a_run_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "predictions.jsonl").write_text("mine")
    with pytest.raises(FileExistsError):
        Runner(tmp_path, {})


def test_a_second_command_in_the_folder_is_refused_and_loses_nothing(tmp_path):
    def work(jobs):
        with pytest.raises(ValueError, match="Another command"):
            Runner(tmp_path, {})
        return [{"n": 1}]

    Runner(tmp_path, {}).collect("step", {"a": 1}, work)
    assert Runner(tmp_path, {}).rows == {"step/a": {"key": "step/a", "n": 1}}
