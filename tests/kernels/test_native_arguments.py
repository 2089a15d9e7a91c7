"""Python and C++ agree on the native layers' arguments."""

import re

import pytest
from helpers import ROOT

from read_twice.kernels import extension, native_arguments

SOURCE = (ROOT / "src/read_twice/kernels/csrc/module.cpp").read_text()
LISTS = [" ".join(re.findall(r"\.(\w+)", found)) for found in re.findall(r"(?:nested|\.read)\(([^()]*)\)", SOURCE)]
TUPLES = [value for value in vars(native_arguments).values() if hasattr(value, "_fields")]


@pytest.mark.parametrize("kind", TUPLES, ids=lambda kind: kind.__name__)
def test_the_extension_reads_these_fields_in_this_order(kind):
    names = " ".join(name.rstrip("_") for name in kind._fields)
    assert any(f"{found} ".startswith(f"{names} ") for found in LISTS)


@pytest.mark.parametrize(("arguments", "error"), [((), IndexError), ((1, 2), TypeError)])
def test_too_few_or_too_many_are_refused(arguments, error):
    if not extension.builds():
        pytest.skip("the native extension is not built")
    with pytest.raises(error):
        extension.load().team_size(*arguments)
