"""Native kernels take their arguments by name."""

import pytest

from read_twice.kernels import extension

pytestmark = pytest.mark.skipif(not extension.builds(), reason="the native extension is not built")
NO_ROWS = {"x": 0, "dense": ((0, 0), None, 1, 1), "out": 0, "rows": 0, "threads": 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (NO_ROWS | {"width": 1}, "an unknown argument"),
        ({name: value for name, value in NO_ROWS.items() if name != "rows"}, "no rows"),
        (NO_ROWS | {"dense": ((0, 0), None, 1)}, "a tuple of another length"),
        ({}, "without names|no x"),
    ],
)
def test_a_missing_or_unknown_argument_is_refused(arguments, words):
    extension.load().linear(**dict(reversed(NO_ROWS.items())))
    with pytest.raises(TypeError, match=words):
        extension.load().linear(**arguments)
