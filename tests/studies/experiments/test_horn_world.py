"""The task's generator against brute force."""

import itertools
import random

from read_twice.studies.experiments.horn_rules import World


def test_horn_problems_agree_with_a_brute_force_solver():
    world, rng = World(10, 3, 2), random.Random(0)
    for oracle, turn, _ in itertools.product(("kept", "absent", "renamed"), (0, 1), range(25)):
        state, goal, pool, answer = problem = world.problem(rng, 12, 0.1, 3, oracle, turn)
        two_steps = {(a, b) for (a, b), (c, d) in itertools.product(world.rules, repeat=2) if b == c and d == goal}
        good = {n for n, rule in enumerate(world.rules) if rule[0] == state and (rule[1] == goal or rule in two_steps)}
        assert good == set(world.useful(state, goal))
        assert len(pool) == 12
        assert [name for name in pool if pool[name] in good] == [answer] * (oracle != "absent")
        assert all((name != n) == (n < 6 or (oracle, name) == ("renamed", answer)) for name, n in pool.items())
        if oracle != "absent":
            assert world.is_right(problem, answer)
            assert answer in list(pool)[-3:]
            assert oracle == "kept" or not world.is_right(problem, pool[answer])
    random_pools, ordered = ([world.retrieved(rng, 2, beta) for _ in range(40)] for beta in (0, 3))
    assert all(world.is_right(p, list(p.pool)[-1]) for p in ordered)
    assert sum(world.is_right(p, list(p.pool)[-1]) for p in random_pools) < 8
