"""The gated delta rule in chunks: a triangular solve inside a chunk, the state between chunks.

With S the state before a chunk, and L_ts the decay from its token s to its token t, token t writes

    u_t = beta_t (v_t - L_t,start S^T k_t - sum_{s < t} L_ts (k_t . k_s) u_s)

under its key. That is a triangular system in u. Given u, the outputs and the next state are linear attention's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from read_twice.kernels.spans import LOG_FLOOR, States, fade, scan_chunks

DELTA_CHUNK = 32


def delta_chunked(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    if v.shape[1] == 0:
        return state.clone(), v.clone()
    heads_per_group = v.shape[2] // k.shape[2]

    def step(chunks: Sequence[Tensor], states: States) -> tuple[Tensor, States]:
        (before,) = states  # [sequences, heads, size, width]
        queries, keys, values, log_decays, strengths = (chunk.float().transpose(1, 2) for chunk in chunks)
        if heads_per_group > 1:
            queries = queries.repeat_interleave(heads_per_group, dim=1)
            keys = keys.repeat_interleave(heads_per_group, dim=1)
        strengths = strengths[..., None]
        elapsed = log_decays.clamp(min=LOG_FLOOR).cumsum(-1)[..., None]  # [sequences, heads, tokens, 1]
        between = fade(elapsed - elapsed.mT)  # L_ts, where s <= t
        since_start = fade(elapsed)

        overlaps = keys @ keys.mT * (between * strengths)  # the solve reads only what lies below the diagonal
        errors = strengths * (values - since_start * (keys @ before))
        written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)

        output = since_start * (queries @ before) + (queries @ keys.mT * between).tril() @ written
        total = elapsed[:, :, -1:]
        after = fade(total) * before + keys.mT @ (written * fade(total - elapsed))
        return output.transpose(1, 2), (after,)

    output, (final,) = scan_chunks(step, (q, k, v, log_decay, beta), (state,), spans, DELTA_CHUNK)
    assert output is not None
    return final.contiguous(), output.to(v.dtype)
