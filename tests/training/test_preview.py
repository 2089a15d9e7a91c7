"""The example that is printed before training."""

import torch
from chat_helpers import tokenizer_with

from read_twice.training.examples import Example
from read_twice.training.fine_tuning import print_example


def test_the_answer_is_marked_in_a_short_and_harmless_text(capsys):
    tokenizer = tokenizer_with()
    ids = torch.tensor(tokenizer.encode("a" * 5000 + "\x1b[2J?Yes<|end|>"))
    print_example(Example.supervised_from(ids, len(ids) - 4).columns(), tokenizer)
    printed = capsys.readouterr().out
    assert "its 4 tokens" in printed
    assert "\\x1b[2J?>>>Yes<|end|><<<" in printed
    assert len(printed) < 2000
