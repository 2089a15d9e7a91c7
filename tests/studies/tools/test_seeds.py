"""The report over a study's seeds."""

from read_twice.studies.tools.report import RATES
from read_twice.studies.tools.seeds import write_seed_report


def test_a_lead_is_paired_by_seed(tmp_path):
    def rows(right):
        return {4: [dict.fromkeys(RATES, number < right) for number in range(10)]}

    seeds = [{"x": rows(right), "y": rows(right + 2)} for right in (4, 5, 6)]
    report = write_seed_report(tmp_path, {"Free": seeds})
    assert "| x | 4 | 50 (25 to 75) |" in report
    assert "| y | 4 | +20 (+20 to +20) |" in report
    assert (tmp_path / "report-seeds.md").read_text() == report
