import pytest

from read_twice.tools.calls import Call
from read_twice.tools.grounding import Grounding

TOOLS = [{"name": "sail", "parameters": {"required": ["port"]}}]


def grounding(request):
    return Grounding(request, request, TOOLS)


@pytest.mark.parametrize(
    ("request_", "optional", "is_kept"),
    [
        ("Sail to Oban with two cars", {"cars": 2}, True),
        ("Sail to Oban at 5% off", {"discount": 0.05}, True),
        ("Sail to Oban at night", {"at_night": True}, True),
        ("Sail to Oban, in miles", {"unit": "mile"}, True),
        ("Sail to Oban", {"cars": 2}, False),
        ("Sail to Oban, the one up north", {"speed": 100}, False),
        ("Sail to Oban", {"unit": "km"}, False),
    ],
)
def test_an_optional_argument_stays_only_if_it_was_said(request_, optional, is_kept):
    (call,) = grounding(request_).kept([Call("sail", {"port": "Skye"} | optional)])
    assert call.arguments == {"port": "Skye"} | (optional if is_kept else {})


def test_a_tool_is_called_again_only_for_what_the_request_lists():
    oban, mull, skye = (Call("sail", {"port": port}) for port in ("Oban", "Mull", "Skye"))
    both = grounding("Sail to Oban and Mull.")
    assert both.kept([oban, mull, oban, skye]) == [oban, mull]
    assert (both.wants_more([oban]), both.wants_more([oban, mull])) == (True, False)
    assert grounding("Sail from Mull to Oban.").kept([oban, mull]) == [oban]
