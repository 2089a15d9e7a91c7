"""`help()` is enough: every public class, function and method describes each of its arguments."""

import dataclasses
import inspect
import re

import pytest
from transformers import PreTrainedConfig, TrainerCallback

import read_twice


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("read_twice.")


def public_callables():
    for name in read_twice.__all__:
        exported = getattr(read_twice, name)
        if not inspect.isclass(exported):
            yield name, exported
            continue
        for member, value in inspect.getmembers(exported, inspect.isroutine):
            is_seam = member.startswith("foreign_")
            is_a_hook = hasattr(TrainerCallback, member)  # transformers describes these
            if (
                is_ours(value)
                and not is_seam
                and not is_a_hook
                and (not member.startswith("_") or member == "__call__")
            ):
                yield f"{name}.{member}", value


def undescribed(names, text):
    """An entry may describe several, as in "args, state, **kwargs: what Trainer passes"."""
    entries = re.findall(r"^\s+([\w*, ]+):", text, re.MULTILINE)
    return set(names) - {"self", *re.findall(r"\w+", " ".join(entries))}


CALLABLES = dict(public_callables())
CLASSES = [name for name in read_twice.__all__ if inspect.isclass(getattr(read_twice, name))]


@pytest.mark.parametrize("name", CALLABLES)
def test_a_function_describes_its_arguments(name):
    text = inspect.getdoc(CALLABLES[name]) or ""
    assert text
    assert "docs/" not in text
    assert not undescribed(inspect.signature(CALLABLES[name]).parameters, text)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_describes_its_arguments(name):
    cls = getattr(read_twice, name)
    if issubclass(cls, PreTrainedConfig):
        inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
        arguments = [field.name for field in dataclasses.fields(cls) if field.name not in inherited]
    elif issubclass(cls, tuple):
        arguments = cls._fields
    else:
        arguments = inspect.signature(cls.__init__).parameters
    text = f"{cls.__doc__}\n{cls.__init__.__doc__}"
    assert cls.__doc__
    assert "docs/" not in text
    assert not undescribed(arguments, text)
