"""The warning for a library that is newer than any that was tested."""

import sys
import warnings
from types import SimpleNamespace

import pytest
from helpers import ROOT, tiny

from read_twice.support.dependencies import NEWEST_TESTED


@pytest.mark.parametrize("library", NEWEST_TESTED)
def test_a_newer_release_is_warned_of_once_and_a_patch_release_is_not(library, monkeypatch):
    model = tiny("ssm")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for version in (f"{NEWEST_TESTED[library]}.9", "99.0.dev0", "99.0.dev0"):
            monkeypatch.setitem(sys.modules, library, SimpleNamespace(__version__=version))
            model.train()
    assert [str(warning.message).split(" is newer")[0] for warning in caught] == [f"{library} 99.0.dev0"]


@pytest.mark.parametrize(("library", "version"), NEWEST_TESTED.items())
def test_the_constraints_pin_the_newest_tested_release(library, version):
    assert f"\n{library}=={version}." in (ROOT / "constraints.txt").read_text()
