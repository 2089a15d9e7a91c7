"""The greedy and sampling loop that `generate` takes on a CPU. It writes what transformers' own would."""

from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from read_twice.generation.choosing import Chooser
from read_twice.generation.decoder import Decoder


def write_tokens(
    decoder: Decoder,
    ids: Tensor,
    logits: Tensor,
    chooser: Chooser,
    criteria: StoppingCriteriaList,
    pad: int | None,
    streamer: Any,
) -> Tensor:
    """`ids` and the new tokens. The decoder has read all of `ids`, which gave `logits`, and ends one token behind.

    A row that has stopped is filled with `pad`, or without one goes on until all have stopped.
    """
    size, read, live = logits.shape[1], ids.shape[1], list(range(len(ids)))
    stopped = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    while True:
        # The tokens that a grammar forces wait, and are read in one pass when logits are next needed.
        tokens = chooser.forced(ids, live, size) if read < ids.shape[1] else None
        if tokens is None:
            if read < ids.shape[1]:
                logits, read = decoder.read(ids[:, read:]), ids.shape[1]
            tokens = chooser.choose(ids, logits)
        if pad is not None and len(live) < len(ids):
            tokens = tokens.masked_fill(stopped, pad)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        stopped = stopped | criteria(ids, None)
        if streamer is not None:
            streamer.put(tokens)
        flags = stopped.tolist()
        if all(flags):
            break
        if pad is not None and (ending := [row for row in live if flags[row]]):
            logits, read = decoder.read(ids[:, read:]), ids.shape[1]
            decoder.retire(ending)
            live = [row for row in live if not flags[row]]

    if streamer is not None:
        streamer.end()
    if decoder.keeps_state:
        if read < ids.shape[1] - 1:
            decoder.read(ids[:, read:-1])
        decoder.commit()
    return ids
