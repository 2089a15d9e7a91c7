"""Seeded kernel inputs at awkward sizes."""

import torch

from read_twice.kernels.prefix_attention.features import feature_count

PADDED = [[0, 0, 70], [1, 0, 0]]
PACKED = [[0, 0, 1], [0, 1, 66], [0, 67, 3], [1, 0, 25], [1, 25, 40]]
LONG_PACKED = [[0, 0, 30], [0, 30, 270], [1, 0, 257], [1, 257, 40]]

ATTENTION_CASES = [
    *({"length": length, "heads": 2} for length in (1, 3, 24, 65)),
    {"length": 1, "decay": True, "dim": 16, "width": 112, "heads": 2, "batch": 1},
    {"length": 330, "decay": True, "batch": 1, "heads": 2},
    {"length": 50, "dim": 16, "width": 64, "heads": 1},
    {"length": 50, "dim": 16, "width": 112, "heads": 1},
    {"length": 9, "dim": 1, "width": 1},
    {"length": 70, "spans": PADDED, "decay": True},
    {"length": 70, "spans": PACKED, "heads": 2},
    {"length": 70, "spans": PACKED, "queries": False, "heads": 2},
    {"length": 2, "queries": False, "decay": True},
    {"length": 300, "spans": LONG_PACKED, "heads": 1},
]
SCAN_CASES = [
    *({"length": length} for length in (1, 3, 24, 65)),
    {"length": 1, "size": 128, "width": 112, "heads": 2, "batch": 1},
    *({"length": 1, "size": 64, "width": width, "heads": 2, "groups": 1} for width in (32, 64)),
    {"length": 330, "batch": 1, "heads": 2},
    {"length": 50, "size": 128, "width": 64, "heads": 2, "groups": 1},
    {"length": 30, "heads": 7, "groups": 1},
    {"length": 9, "size": 1, "width": 1},
    {"length": 70, "spans": PADDED},
    {"length": 70, "spans": PACKED, "heads": 2},
    {"length": 300, "spans": LONG_PACKED, "heads": 1, "groups": 1},
]
DELTA_CASES = [
    *({"length": length} for length in (1, 3, 24, 65)),
    {"length": 1, "size": 128, "width": 128, "heads": 2, "batch": 1},
    {"length": 2, "size": 9, "width": 16, "heads": 2, "groups": 1},
    {"length": 50, "size": 128, "width": 128, "heads": 1, "groups": 1, "batch": 1},
    {"length": 9, "size": 1, "width": 1},
    {"length": 70, "spans": PADDED},
    {"length": 70, "spans": PACKED, "heads": 2},
]
WINDOW_CASES = [
    {"length": 1, "memory": 0},
    {"length": 1, "memory": 6, "past": (2, 40)},
    {"length": 9, "memory": 3, "groups": 4},
    {"length": 64, "memory": 70, "groups": 1},
    {"length": 65, "memory": 4, "past": (0, 3)},
    {"length": 140, "memory": 100, "past": (1, 7)},
    {"length": 70, "memory": 5, "period": 23},
]


def attention_inputs(length=9, batch=2, heads=3, dim=3, width=10, spans=None, decay=False, queries=True):
    torch.manual_seed(length)
    q, k, v = (torch.randn(batch, length, heads, size) for size in (dim, dim, width))
    sums = torch.randn(batch if spans is None else len(spans), heads, feature_count(dim), width)
    norms = 0.02 * torch.rand(sums.shape[:3])
    norms[..., 0] += 5
    log_decay = -torch.linspace(0.005, 0.3, heads) if decay else None
    return q if queries else None, k, v, sums, norms, log_decay, spans and torch.tensor(spans)


def scan_inputs(length=9, batch=2, heads=4, groups=2, size=5, width=10, spans=None):
    torch.manual_seed(length)
    x, dt = torch.randn(batch, length, heads, width), torch.rand(batch, length, heads) + 0.01
    b, c = torch.randn(2, batch, length, groups, size)
    state = torch.randn(batch if spans is None else len(spans), heads, size, width)
    return x, dt, torch.logspace(-2.5, 0.3, heads), b, c, torch.randn(heads), state, spans and torch.tensor(spans)


def delta_inputs(length=9, batch=2, heads=4, groups=2, size=5, width=10, spans=None):
    torch.manual_seed(length)
    q, k = torch.nn.functional.normalize(torch.randn(2, batch, length, groups, size), dim=-1)
    log_decay = -torch.rand(batch, length, heads) * torch.logspace(-2.5, 0.3, heads)
    state = torch.randn(batch if spans is None else len(spans), heads, size, width)
    v = torch.randn(batch, length, heads, width)
    return q, k, v, log_decay, torch.rand(batch, length, heads), state, spans and torch.tensor(spans)


def window_inputs(length, memory, sinks, groups=2, past=(0, 0), period=None, width=6):
    q, sink_q = torch.randn(2, 2, length, 4, width)
    keys, values = torch.randn(2, 2, memory + length, groups, width)
    positions, documents = torch.arange(length) + torch.tensor(past)[:, None], None
    if period:
        positions = positions % period
        documents = (positions == 0).flatten().cumsum(0).view_as(positions) - 1
    if sinks is None:
        return q, keys, values, positions, None, None, None, None
    sink_keys, sink_values = torch.randn(2, 2 if documents is None else documents.max() + 1, sinks, groups, width)
    return q, keys, values, positions, sink_q, sink_keys, sink_values, documents
