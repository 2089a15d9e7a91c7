"""Lists and objects that were stored as text."""

import pytest

from read_twice.data.cells import MAX_PRINTED, decoded


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" ", None),
        ("""['a, b', "it's", None, -1.5e-3]""", ["a, b", "it's", None, -0.0015]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[np.str_('a'), np.int64(3)]", ["a", 3]),
        ("{'text': array(['a'], dtype=object), 'other': None}", {"text": ["a"]}),
        ("{'on': true, 'pair': (1, 2)}", {"on": True, "pair": [1, 2]}),
    ],
)
def test_text_is_read_as_json_python_or_numpy_wrote_it(text, value):
    assert decoded(text, "It") == value


@pytest.mark.parametrize(
    "text", ["['a' ... 'z']", "['a'", "[print(1)]", "[2**9]", "[" * 5000, "['" + "a" * MAX_PRINTED + "']"], ids=range(6)
)
def test_anything_else_is_refused_and_never_run(text):
    with pytest.raises(ValueError, match=r"^It is .*not JSON"):
        decoded(text, "It")
