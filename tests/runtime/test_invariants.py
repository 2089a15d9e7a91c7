"""The invariants of docs/models.md, as seeded property tests on every back end."""

import random

import pytest
import torch
from helpers import GROWING_KINDS, KINDS, TRITON, close, tiny, tokens


def lengths(*values):
    return torch.tensor(values)


def scatter(rows, width, generator):
    """The rows with junk padding at random places."""
    ids, mask = tokens(len(rows), width, seed=9), torch.zeros(len(rows), width, dtype=torch.long)
    for index, row in enumerate(rows):
        places = sorted(generator.sample(range(width), len(row)))
        ids[index, places], mask[index, places] = row, 1
    return ids, mask


@torch.no_grad()
def test_pieces_equal_one_pass(model, backend, device):
    model, ids, prefix = model.to(device), tokens(2, 23).to(device), lengths(7, 4)
    whole = model(ids, prefix_lengths=prefix).logits
    first, *rest = ids.split([7, 5, 1, 7, 2, 1], dim=1)
    output = model(first, prefix_lengths=prefix)
    pieces = [output.logits] + [model(piece, cache=output.cache).logits for piece in rest]
    close(torch.cat(pieces, dim=1), whole)
    assert output.cache.get_seq_length() == 23


@torch.no_grad()
def test_every_split_point_and_single_steps_equal_one_pass(model):
    ids, prefix = tokens(1, 140), lengths(6)
    whole = model(ids, prefix_lengths=prefix).logits
    for split in [*range(6, 14), 63, 64, 65, 128, 139]:
        cache = model(ids[:, :split], prefix_lengths=prefix).cache
        close(model(ids[:, split:], past_key_values=cache).logits, whole[:, split:])
    cache = model(ids[:, :6], prefix_lengths=prefix).cache
    close(torch.cat([model(token, cache=cache).logits for token in ids[:, 6:].split(1, dim=1)], dim=1), whole[:, 6:])


@torch.no_grad()
def test_padding_anywhere_changes_nothing(model, backend, device):
    model, generator = model.to(device), random.Random(0)
    sizes = [(9, 0, 4), (2, 6, 1), (5, 1, 0)]  # each row's real tokens in three calls
    rows = [tokens(sum(size), seed=seed) for seed, size in enumerate(sizes)]
    prefix, cache, found = lengths(6, 2, 5), model.cache_class(), [[] for _ in rows]
    for call, parts in enumerate(zip(*(row.split(size) for row, size in zip(rows, sizes, strict=True)), strict=True)):
        ids, mask = (x.to(device) for x in scatter(parts, 11, generator))
        logits = model(ids, mask, cache=cache, prefix_lengths=None if call else prefix).logits
        for kept, row, real in zip(found, logits, mask, strict=True):
            kept.append(row[real.bool()])
    for index, row in enumerate(rows):
        alone = model(row[None].to(device), prefix_lengths=prefix[index, None]).logits[0]
        close(torch.cat(found[index]), alone)
        close(logits[index, -1], alone[-1])


@pytest.mark.parametrize("backend", [TRITON], indirect=True)
def test_each_model_trains_and_steps_on_triton_as_on_torch(model, backend, device, monkeypatch):
    model, ids = model.to(device), tokens(2, 9).to(device)
    mask = torch.arange(8, device=device) >= lengths(0, 2).to(device)[:, None]

    def results():
        output = model(ids[:, :8], mask, prefix_lengths=lengths(5, 3))
        gradients = torch.autograd.grad(output.logits.square().sum(), list(model.parameters()))
        with torch.no_grad():
            return output.logits, model(ids[:, 8:], cache=output.cache).logits, *gradients

    found = results()
    monkeypatch.setenv("READ_TWICE_BACKEND", "torch")
    for pair in zip(found, results(), strict=True):
        close(*pair, 1e-3)


def test_a_row_of_padding_alone_stays_finite(model, backend, device):
    model, ids = model.to(device), tokens(2, 8).to(device)
    mask = torch.tensor([[1] * 8, [0] * 8], device=device)
    labels = ids.masked_fill(torch.arange(8, device=device) < 3, -100)
    output = model(ids, mask, labels=labels)
    output.loss.backward()
    close(output.loss, model(ids[:1], labels=labels[:1]).loss)
    assert output.logits.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_packed_documents_equal_the_documents_alone(model, backend, device):
    model = model.to(device).train()
    rows = [[(9, 4), (1, 1), (17, 14)], [(3, 2), (20, 5)]]  # (length, unsupervised tokens)
    ids, labels, positions, mask = (torch.zeros(2, 29, dtype=torch.long, device=device) for _ in range(4))
    logits, total, count = [], 0, 0
    for row, documents in enumerate(rows):
        start = 2 * row  # the second row is padded on both sides
        for size, prompt in documents:
            document = tokens(1, size, seed=size).to(device)
            targets = document.masked_fill(torch.arange(size, device=device) < prompt, -100)
            alone = model(document, labels=targets, num_items_in_batch=1)
            logits.append(alone.logits[0])
            total, count, place = total + alone.loss, count + size - prompt, (row, slice(start, start + size))
            ids[place], labels[place], positions[place], mask[place] = document, targets, torch.arange(size), 1
            start += size
    packed = model(ids, mask, positions, labels=labels)
    close(packed.logits[mask.bool()], torch.cat(logits))
    close(packed.loss, total / count)
    parameters = list(model.parameters())
    gradients = (torch.autograd.grad(loss, parameters) for loss in (packed.loss, total / count))
    for found, expected in zip(*gradients, strict=True):
        close(found, expected, 1e-3)


@torch.no_grad()
def test_a_later_token_never_changes_earlier_logits(model, backend, device):
    model, ids = model.to(device), tokens(1, 70).to(device)
    before = model(ids, prefix_lengths=lengths(5)).logits
    for place in (5, 64):
        changed = ids.clone()
        changed[0, place] += 1
        after = model(changed, prefix_lengths=lengths(5)).logits
        assert torch.equal(after[:, :place], before[:, :place])
        assert not torch.equal(after[:, place], before[:, place])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_states_are_float32_and_of_constant_size(model, dtype):
    model = model.to(dtype)
    caches = [model(tokens(2, length), prefix_lengths=lengths(1, 1)).cache for length in (1, 300)]
    model(tokens(2, 1), cache=caches[1])
    growing = sum(kind in ("full_attention", "parallel") for kind in model.config.layer_types)
    bytes_a_token = 2 * 2 * 2 * 6 * 4 * growing  # two rows' keys and values
    assert caches[1].nbytes - caches[0].nbytes == 300 * bytes_a_token
    for tensor in caches[1]._named_tensors().values():
        assert tensor.dtype in (torch.float32, torch.int64)
        assert tensor.untyped_storage().nbytes() <= 3 * tensor.nbytes  # no view keeps a whole activation alive


@pytest.mark.parametrize("limit", [None, [0.02, 0.05]])
def test_training_evaluation_and_steps_agree_under_gate_control(limit):
    model, ids = tiny("ssm", time_step_limit=limit, gate_offset=1.0), tokens(2, 12)
    model.scale_decay(0.1, heads=[0, 3])
    trained = model.train()(ids).logits
    cache = model.eval().cache_class()
    close(torch.cat([model(token, cache=cache).logits for token in ids.split(1, dim=1)], dim=1), trained)
    assert limit is None or not torch.allclose(tiny("ssm", gate_offset=1.0)(ids).logits, trained, atol=1e-2)


@pytest.mark.parametrize(
    "overrides",
    [
        {"layer_types": ["linear_attention"] * 4},
        {"layer_types": ["sliding_attention", "linear_attention"] * 2, "sliding_window": 1},
        {"layer_types": ["conv"] * 4, "conv_kernel": 1, "intermediate_size": 0},
        {"layer_types": ["sliding_attention"] * 4, "layer_overrides": [{}, {"sliding_window": 90}, {}, {}]},
        {"encoder_length": None, "partial_rotary_factor": 0.5, "linear_num_heads": 5, "linear_head_dim": 7},
    ],
    ids=str,
)
@torch.no_grad()
def test_any_layout_steps_as_it_reads(overrides):
    model, ids = tiny("jrt", **overrides), tokens(2, 20)
    cache = model(ids[:, :14], prefix_lengths=lengths(14, 3)).cache
    steps = torch.cat([model(token, cache=cache).logits for token in ids[:, 14:].split(1, dim=1)], dim=1)
    close(steps, model(ids, prefix_lengths=lengths(14, 3)).logits[:, 14:])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in GROWING_KINDS])  # whose state has no one shape
@torch.no_grad()
def test_the_decode_step_compiles_whole_and_exports(kind):
    model, ids = tiny(kind), tokens(2, 14)
    whole = model(ids, prefix_lengths=lengths(8, 5)).logits
    start = model(ids[:, :8], prefix_lengths=lengths(8, 5)).cache
    graphs = []
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    exported = torch.export.export(model, (ids[:, 8:9].clone(),), {"cache": start.copy()}).module()
    cache, passed = start.copy(), start.copy()
    for t in range(8, 14):
        close(step(ids[:, t : t + 1].clone(), cache=cache).logits[:, 0], whole[:, t])
        output = exported(ids[:, t : t + 1].clone(), cache=passed)
        passed = output.cache
        close(output.logits[:, 0], whole[:, t])
    assert len(graphs) == 1
    assert cache.get_seq_length() == passed.get_seq_length() == 14


@pytest.mark.parametrize("kind", GROWING_KINDS)
@torch.no_grad()
def test_a_step_on_a_growing_cache_compiles_for_any_length(kind):
    model, ids, graphs = tiny(kind), tokens(2, 14), []
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    cache = model(ids[:, :8]).cache
    steps = [step(token.clone(), cache=cache).logits for token in ids[:, 8:].split(1, dim=1)]
    close(torch.cat(steps, dim=1), model(ids).logits[:, 8:])
    assert len(graphs) <= 2  # one for the first length, and one for any


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("jrt", {"num_hidden_layers": 3}),
        ("based", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}),
        ("ssm", {"num_hidden_layers": 1}),
        ("hybrid", {"num_hidden_layers": 1, "layer_types": ["hybrid_attention"], "layer_overrides": [{}]}),
    ],
)
@torch.no_grad()
def test_export_takes_any_length(kind, layers):
    model = tiny(kind, **layers)  # one of each kind, since tracing is slow
    options = {"prefix_lengths": lengths(3, 2), "use_cache": False}
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "prefix_lengths": None, "use_cache": None}
    exported = torch.export.export(model, (tokens(2, 9),), options, dynamic_shapes=shapes).module()
    for length in (5, 64, 131):
        close(exported(tokens(2, length), **options).logits, model(tokens(2, length), **options).logits)
