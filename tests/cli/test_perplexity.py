"""`read-twice perplexity`."""

import pytest
from helpers import text_model
from training_helpers import saved_text_model

from read_twice.cli.main import main
from read_twice.studies.measures import token_losses


def test_recall_perplexity_scores_nothing_that_the_encoder_read(tmp_path, capsys):
    model, ids = text_model("jrt", initializer_range=0.3), list(range(20, 32))
    losses, changed = token_losses(model, ids, 6), token_losses(model, [*ids[:7], 99, *ids[8:]], 6)
    assert len(losses) == 6
    assert losses[0] == pytest.approx(changed[0])
    assert losses[2] != pytest.approx(changed[2])
    assert losses[0] != pytest.approx(token_losses(model, ids)[5])
    (text := tmp_path / "text.txt").write_text("one two three " * 9)
    command = [
        "perplexity",
        saved_text_model("jrt", tmp_path / "model"),
        "--data",
        str(text),
        "--train-data",
        str(text),
    ]
    assert main([*command, "--out", str(tmp_path / "out"), "--length", "32", "--device", "cpu"]) == 0
    assert "| Recall | 4 to 15 tokens back | 48 |" in capsys.readouterr().out
