"""Tracing a call's values to what was said."""

import pytest

from read_twice.tools.calls import Call
from read_twice.tools.grounding import Grounding

PARAMETERS = {"deck": {"enum": ["upper", "lower"]}, "cabins": {"type": "integer", "default": 1}}


def grounding(request, required=("port",)):
    tool = {"name": "sail_ship", "parameters": {"properties": PARAMETERS, "required": list(required)}}
    return Grounding(request, request, [tool])


@pytest.mark.parametrize(
    ("request_", "arguments", "verdict"),
    [
        ("Sail with twenty-five cars", {"cars": 25}, "said"),
        ("Sail at 5% off", {"discount": 0.05}, "said"),
        ("Sail at night", {"at_night": True}, "said"),
        ("Sail, in miles", {"unit": "mile"}, "said"),
        ("Sail", {"cabins": 1}, "said"),
        ("Sail for a month", {"days": 30}, "guessed"),
        ("Sail, and pay in dollars", {"currency": "USD"}, "guessed"),
        ("Sail on 14 May", {"date": "2027-05-14"}, "guessed"),
        ("Sail", {"at_night": False}, "guessed"),
        ("Sail with some cars", {"cars": 100}, "missing"),
        ("Sail the one up north", {"speed": 100}, "missing"),
        ("Sail", {"currency": "USD"}, "missing"),
        ("Sail quickly", {"deck": "upper"}, "missing"),
        ("Sail the ship", {"vessel": "the ship"}, "missing"),
        ("Sail it", {"vessel": "it"}, "missing"),
        ("Sail, and tell Bob", {"to": "bob@example.com"}, "missing"),
    ],
)
def test_a_required_value_is_said_or_guessed_or_missing(request_, arguments, verdict):
    traced = grounding(request_, required=arguments)
    call = Call("sail_ship", arguments)
    assert ("missing" if traced.missing(call) else "guessed" if traced.guessed(call) else "said") == verdict


def test_an_optional_value_is_never_missing():
    call = Call("sail_ship", {"port": "Oban", "cars": 2})
    assert (grounding("Sail to Oban").missing(call), grounding("Sail to Oban").guessed(call)) == ([], ["cars"])


def test_a_further_call_is_an_echo_unless_its_values_were_said():
    oban, mull, skye = (Call("sail_ship", {"port": port}) for port in ("Oban", "Mull", "Skye"))
    both = grounding("Compare Oban with Mull.")
    assert [both.is_echo(call, [oban]) for call in (mull, oban, skye)] == [False, True, True]
    assert not both.is_echo(Call("sail_ship", {"port": "CNU"}), [oban])
    assert (both.wants_more([oban]), both.wants_more([oban, mull])) == (True, False)
