"""The experiments' training loop."""

import pytest
from helpers import close
from study_helpers import shortened

from read_twice.studies.experiments import fitting


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    preset, run, models = shortened("gate-schedule"), {"order": "shuffled", "schedule": "tightened", "seed": 0}, []
    forward = fitting._logits

    def killed_once(model, *args):
        models.append(model)
        if len(models) == 5:
            raise KeyboardInterrupt
        return forward(model, *args)

    monkeypatch.setattr(fitting, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(fitting, "_logits", killed_once)
    with pytest.raises(KeyboardInterrupt):
        preset.measure(run, tmp_path / "a.pt")
    resumed, model = preset.measure(run, tmp_path / "a.pt"), models[-1]
    calls = len(models)
    assert resumed == preset.measure(run, tmp_path / "b.pt")
    assert len(models) - calls == calls - 1
    assert model.config.decay_scales[0][0] == pytest.approx(preset.strong)
    for weight, other in zip(model.parameters(), models[-1].parameters(), strict=True):
        close(weight, other)
