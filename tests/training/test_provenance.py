"""What counts as the same run."""

from read_twice.training.resuming import decisive_flags


def test_flags_are_compared_by_meaning():
    typed = ["--save-steps", "5", "--seed=3", "--use_cpu", "--bf16", "--report_to", "a", "b", "--learning-rate", "1"]
    assert decisive_flags(typed) == {"seed": "3", "bf16": "", "learning_rate": "1"}
    assert decisive_flags(["--dataloader_drop_last", "--dataloader_num_workers", "2"]) == {"dataloader_drop_last": ""}
