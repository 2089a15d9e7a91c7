"""Pools of tools."""

from helpers import shared_file

from read_twice.studies.tools.bfcl import read_entries
from read_twice.studies.tools.pools import Pools, Retrieval


def test_pools_hold_the_right_definition_once_and_follow_beta():
    entries = read_entries("simple_python", str(shared_file("bfcl")))
    pools = Pools(entries)
    for entry in entries:
        best = pools.pool(entry, 4, Retrieval())
        assert entry.tools[0] in best
        assert len({tool["name"] for tool in best}) == 4
        assert pools.pool(entry, 4, Retrieval("best_last")) == best[::-1]
        shuffled = pools.pool(entry, 4, Retrieval("shuffled"))
        assert shuffled == pools.pool(entry, 4, Retrieval("shuffled"))
        assert all(tool in best for tool in shuffled)
    at_random, noisy, ordered = (
        sum(entry.tools[0] in pools.pool(entry, 4, Retrieval(beta=beta)) for entry in entries) for beta in (0, 5, 1e9)
    )
    assert at_random < 15 < noisy < 340 < ordered < 400
    assert len(pools.pool(entries[0], 9999, Retrieval())) == 370
