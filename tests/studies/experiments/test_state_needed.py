"""Reading a state's size off curves of accuracy."""

from read_twice.studies.experiments.associative_recall import state_needed


def test_the_first_crossing_is_found_on_a_logarithmic_axis():
    curve = {1600: 0.9, 100: 0.2, 400: 0.7, 6400: 0.1, 25600: 1.0}
    assert state_needed([curve], 0.8).bytes() == "800"


def test_ratios_are_geometric_means_over_seeds():
    small = state_needed([{10: 0, 100: 0.8}] * 3, 0.8)
    large = state_needed([{10: 0, size: 0.8} for size in (200, 400, 800)], 0.8)
    assert small.times_less_than(large) == "4.0 (0.7 to 22.4)"  # 4 / 2^(4.303 / sqrt 3), and 4 times that power


def test_a_curve_that_does_not_cross_gives_a_bound_or_nothing():
    crossing, above, below = {100: 0.6, 400: 1.0}, {100: 0.9, 400: 1.0}, {100: 0.1, 400: 0.7}
    exact, bound = state_needed([crossing], 0.8), state_needed([above], 0.8)
    assert state_needed([crossing, below], 0.8) is None
    assert bound.bytes() == "at most 100"
    ratios = bound.times_less_than(exact), exact.times_less_than(bound), bound.times_less_than(bound)
    assert ratios == ("at least 2.0", "at most 0.5", "unknown")
