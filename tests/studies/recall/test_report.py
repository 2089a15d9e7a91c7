"""The plots of recall results."""

from contextlib import nullcontext

from matplotlib.figure import Figure

from read_twice.studies.recall import run


def test_only_costs_that_lie_far_apart_get_a_logarithmic_axis(tmp_path, monkeypatch):
    plots = list(Figure(layout="constrained").subplots(1, 2))
    monkeypatch.setattr(run, "panels", lambda *_: nullcontext(plots))
    costs = {"default": {"tokens": 300, "seconds": 1}, "iterative": {"tokens": 10_000, "seconds": 15}}
    run.write_report(tmp_path, {"task": {way: [{"correct": True} | cost] for way, cost in costs.items()}})
    assert [axes.get_xscale() for axes in plots] == ["log", "linear"]


def test_a_files_name_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "panels", lambda *_: nullcontext(list(Figure(layout="constrained").subplots(1, 2))))
    name = "<img src=x>|[a](b)\n*c* __d__ e_f&g.csv"
    text = run.write_report(tmp_path, {name: {"default": [{"correct": True, "tokens": 1, "seconds": 1}]}})
    assert text.splitlines()[2].startswith(r"| \<img src=x>\|\[a\](b) \*c\* \_\_d\_\_ e_f\&g.csv | default |")
