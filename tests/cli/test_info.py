"""`read-twice info`."""

from read_twice.cli.main import main


def test_info_explains_each_choice(monkeypatch, capsys):
    monkeypatch.setenv("READ_TWICE_BACKEND", "torch")
    assert main(["info"]) == 0
    assert capsys.readouterr().out.count("on cpu: torch (forced by READ_TWICE_BACKEND)") == 5
