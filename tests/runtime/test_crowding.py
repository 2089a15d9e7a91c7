import pytest
import torch
from helpers import tiny, tokens

from read_twice.kernels import extension


@pytest.mark.skipif(not extension.builds(), reason="the native extension is not built")
def test_torch_follows_the_kernels_while_generating_and_gets_its_threads_back(monkeypatch):
    threads, seen, sizes = [4], [], iter([4, 2, 1, 4, 2])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(extension.load(), "team_size", lambda wanted: min(wanted, next(sizes)))
    tiny("ssm").generate(tokens(1, 3), max_new_tokens=5, logits_processor=[lambda _, x: seen.append(threads[-1]) or x])
    assert seen == [4, 2, 1, 4, 2]
    assert threads[-1] == 4
