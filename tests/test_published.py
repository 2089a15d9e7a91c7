"""`./run published`, on stand-ins."""

import importlib
from unittest.mock import Mock

import pytest
from helpers import ROOT, byte_tokenizer
from hybrid_models import qwen_with_images


@pytest.fixture
def published(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    module = importlib.import_module("benchmarks.quality.published")
    monkeypatch.setattr(module, "logging", Mock())  # whose settings would outlast the test
    return module


def test_random_weights_have_the_right_logits_and_fail_the_checks_of_a_trained_model(published, tmp_path, capsys):
    for part in (qwen_with_images(), byte_tokenizer(chat=True)):
        part.save_pretrained(tmp_path)
    assert published.main([str(tmp_path), str(tmp_path / "absent")]) == 1
    lines = [line.partition(":")[0].split() for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    expected = ["ok logits", "FAILED perplexity", "FAILED answer", "ok tool call", "not run"]
    assert list(map(" ".join, lines)) == expected
    assert published.main([str(tmp_path / "absent")]) == 2


def test_the_weekly_workflow_names_every_checkpoint(published):
    workflow = (ROOT / ".github" / "workflows" / "published.yml").read_text()
    assert [name for name in published.CHECKPOINTS if f"- {name}\n" not in workflow] == []
