"""The toy model against its theory."""

import math

import pytest
import torch
from helpers import close

from read_twice.studies.experiments.fitting import generator
from read_twice.studies.experiments.toy_gating import (
    Learner,
    Memorising,
    hidden,
    predicted_accuracy,
    reach,
    simulated_accuracy,
)

TASK = Memorising(keys=8, length=4, distance=2, flips=0.1)


def simulated_rates(alpha):
    learner = Learner(TASK, alpha, generator())
    learner.descend(learner.gradients(), 1.0)
    return tuple(learner.measure()[name] for name in ("memorising", "retrieving"))


def test_initial_rates_and_their_crossover():
    for alpha in (0.9, 0.3, 0.01):
        memorising, retrieving = simulated_rates(alpha)
        assert (memorising, retrieving) == pytest.approx(TASK.initial_rates(alpha))
        assert retrieving / memorising == pytest.approx(8 * alpha**2 / (0.8 * (1 + alpha) ** 2))
    assert simulated_rates(TASK.crossover)[0] == pytest.approx(simulated_rates(TASK.crossover)[1])
    assert simulated_rates(math.sqrt(0.8 / 8))[0] > 1.5 * simulated_rates(math.sqrt(0.8 / 8))[1]  # the paper's estimate


def test_sgd_rests_on_the_plateau_under_a_strong_gate():
    learner = Learner(TASK, 1e-5, generator())
    for _ in range(300):
        learner.descend(learner.gradients(512), 2.0)
    assert learner.measure() == pytest.approx({"memorising": math.log(9), "retrieving": 0, "accuracy": 0.9}, abs=0.08)


def test_escape_time_scales_as_the_theory_says():
    constant = math.sqrt(math.pi / 2) / (2 * 0.1 * 0.9)  # the reduced dynamics' integral, as the retention goes to 0
    for alpha in (1e-4, 2e-5):  # above these, the model escapes before it has reached the plateau
        time = Learner(TASK, alpha, generator()).escape_time()
        assert time == pytest.approx(constant / (alpha * math.log(1 / alpha)), rel=0.1)


def test_the_error_formula_and_the_accuracy_without_decay():
    close(simulated_accuracy(64, 48, 8, 4000, generator()), predicted_accuracy(64, 48, 8).float(), 0.03)
    assert predicted_accuracy(128, 1024, 1e9)[0] == pytest.approx(0.638, abs=5e-4)
    assert simulated_accuracy(128, 1024, 1e9, 100, generator()).mean() == pytest.approx(0.638, abs=6e-3)
    rng = generator()  # the simulation's shortcut is the model
    keys, labels = torch.randn(9, 6, 4, generator=rng) / 2, torch.randint(2, (9, 6), generator=rng) * 2.0 - 1
    right = hidden(keys, labels, keys, torch.tensor(-math.log(3)))[..., -1] * labels > 0
    close(simulated_accuracy(4, 6, 3, 9, generator()), right.float().mean(0).flip(0))


def test_reach_grows_as_tau_log_d_over_tau():
    for size, tau in ((64, 2), (64, 8), (512, 2), (512, 8)):
        assert (
            0.55 < reach(simulated_accuracy(size, 8 * tau, tau, 400, generator())) / (tau * math.log(size / tau)) < 0.95
        )
