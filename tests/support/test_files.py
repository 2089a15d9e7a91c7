"""Outputs that appear whole or not at all."""

import errno
import shutil

import pytest

from read_twice.support.files import append_line, require_free, require_output_folder, staged, write_text


def test_only_a_path_that_holds_something_is_taken(tmp_path):
    file = tmp_path / "file"
    require_free(tmp_path, "empty it")
    require_free(file, "remove it")
    file.touch()
    require_free(file, "remove it")
    file.write_text("mine")
    for path in (file, tmp_path):
        with pytest.raises(FileExistsError, match="or remove it"):
            require_free(path, "remove it")


def test_a_draft_replaces_its_target_only_when_it_is_finished(tmp_path):
    target = tmp_path / "new" / "file"
    with staged(target) as draft:
        draft.write_text("first")
        assert not target.exists()
    with pytest.raises(KeyboardInterrupt), staged(target) as draft:
        draft.write_text("second")
        raise KeyboardInterrupt
    assert target.read_text() == "first"
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("rerun", [require_output_folder, lambda folder: write_text(folder / "other", "")])
def test_a_rerun_removes_the_draft_of_a_killed_process_and_not_that_of_a_live_one(rerun, tmp_path):
    with staged(tmp_path / "file") as draft:
        draft.write_text("alive")
        (live,) = tmp_path.iterdir()
        dead = shutil.copytree(live, f"{live}2")  # what a kill leaves: the same files, and no one holds the lock
        require_free(tmp_path, "empty it")
        rerun(tmp_path)
        assert draft.exists()
        assert dead not in map(str, tmp_path.iterdir())
    assert (tmp_path / "file").read_text() == "alive"


def test_a_line_that_does_not_fit_leaves_no_part_behind(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "lines", resource.getrlimit(resource.RLIMIT_FSIZE)
    append_line(path, "first")
    resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            append_line(path, "second")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert path.read_text() == "first\n"
