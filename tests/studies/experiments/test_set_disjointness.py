"""The task's generator."""

from read_twice.studies.experiments.fitting import generator
from read_twice.studies.experiments.set_disjointness import draw_sets


def test_two_sets_share_exactly_the_answer():
    ids, answers = draw_sets(generator(), 50, 24, 3, 9, repeats=2)
    for row, (answer,) in zip(ids.tolist(), answers.tolist(), strict=True):
        assert (row[0], row[4], row[-1]) == (1, 2, 3)
        assert row[:14] == row[14:-1]
        assert set(row[1:4]) & set(row[5:14]) == {answer}
        assert len(set(row)) == 3 + 3 + 9 - 1


def test_fillers_follow_each_set():
    plain, filled = (draw_sets(generator(), 5, 24, 3, 9, fillers=fillers) for fillers in (0, 2))
    assert (filled.ids[:, [4, 5, 16, 17]] == 0).all()
    assert filled.ids[filled.ids != 0].tolist() == plain.ids.flatten().tolist()
