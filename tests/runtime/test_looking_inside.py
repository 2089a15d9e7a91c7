"""Hooks on layers, and `cache.layers`."""

import copy

import pytest
import torch
from helpers import close, tiny, tokens

MASK = torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])
PLACES = {
    "block": lambda block: block,
    "mixer": lambda block: block.mixers[0],
    "projection": lambda block: next(each for each in block.mixers[0].modules() if type(each) is torch.nn.Linear),
    "mlp": lambda block: block.mlp,
}


def steered(tensor):
    tensor = tensor.clone()
    tensor[:, -1] += 3
    return tensor


def steer_output(module, args, output):
    if isinstance(output, torch.Tensor):
        return steered(output)
    return (
        output._replace(output=steered(output[0])) if hasattr(output, "_fields") else (steered(output[0]), *output[1:])
    )


def steer_in_place(module, args, output):
    (output if isinstance(output, torch.Tensor) else output[0])[:, -1] += 3


STEERINGS = {
    "output": lambda module: module.register_forward_hook(steer_output),
    "in place": lambda module: module.register_forward_hook(steer_in_place),
    "input": lambda module: module.register_forward_pre_hook(lambda _, args: (steered(args[0]), *args[1:])),
    "keywords": lambda module: module.register_forward_pre_hook(
        lambda _, args, kwargs: ((steered(args[0]), *args[1:]), kwargs), with_kwargs=True
    ),
}


@pytest.mark.parametrize("steering", STEERINGS)
@pytest.mark.parametrize("place", [*PLACES, "last norm"])
@torch.no_grad()
def test_a_hook_steers_the_last_column_of_a_left_padded_row(place, steering):
    model = tiny("based")
    ids = tokens(2, 6)
    plain = model(ids, MASK).logits
    handle = STEERINGS[steering](model.model.norm if place == "last norm" else PLACES[place](model.model.layers[1]))
    found = model(ids, MASK).logits
    close(found[0, 3:], model(ids[:1, 3:]).logits[0])
    close(found[1], model(ids[1:]).logits[0])
    assert not torch.allclose(found[0, -1], plain[0, -1], atol=1e-2)
    handle.remove()
    close(model(ids, MASK).logits, plain)


@pytest.mark.parametrize(("kind", "repeats"), [("mixed", 1), ("jrt", 2)])
def test_generate_shows_hooks_every_row_and_the_prompts_columns(kind, repeats):
    model = tiny(kind)
    ids = tokens(2, 6)
    options = {"max_new_tokens": 4, "prompt_repeats": repeats, "pad_token_id": 0}
    unhooked = model.generate(ids, attention_mask=MASK, **options)
    seen = []
    watching = model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert torch.equal(model.generate(ids, attention_mask=MASK, **options), unhooked)
    embedded = model.model.embed_tokens(ids) * model.config.embedding_multiplier
    close(seen[0][:, -6:][MASK == 1], embedded[MASK == 1])
    seen.clear()
    assert torch.equal(model.generate(ids, attention_mask=MASK, prefill_chunk_size=2, **options), unhooked)
    assert seen[0].shape[1] == (12 if model.config.has_encoder else 2)  # a prefix is never cut
    seen.clear()
    model.generate(tokens(1, 300), max_new_tokens=1)
    assert [each.shape[1] for each in seen] == [300]
    seen.clear()
    model.generate(ids, attention_mask=MASK, eos_token_id=int(unhooked[0, 6]), **options)
    assert len(seen) > 1
    assert all(len(each) == 2 for each in seen)
    watching.remove()

    model.model.layers[0].register_forward_hook(steer_output)
    together = model.generate(ids, attention_mask=MASK, **options)
    assert torch.equal(together[0, 3:], model.generate(ids[:1, 3:], **options)[0])


def test_a_steered_gradient_is_the_same_under_checkpointing():
    model = tiny("ssm").train()
    model.model.layers[0].mixer.in_proj.register_forward_hook(steer_output)
    gradients = []
    for _ in range(2):
        model.zero_grad()
        model(tokens(2, 6), MASK).logits[MASK == 1].square().sum().backward()
        gradients.append(model.model.embed_tokens.weight.grad)
        model.gradient_checkpointing_enable()
    close(*gradients)

    model.model.layers[0].norm.register_full_backward_hook(lambda *_: None)
    model(tokens(2, 6), MASK.flip(1))
    with pytest.raises(ValueError, match="Pad on the right"):
        model(tokens(2, 6), MASK)


def zero_in_place(view):
    for name in view.names:
        part = getattr(view, name)
        part.zero_() if isinstance(part, torch.Tensor) else zero_in_place(part)


CHANGES = {"zero_": lambda view: view.zero_(), "mul_": lambda view: view.mul_(0.5), "in place": zero_in_place}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changing_a_layers_state_touches_no_copy(model, change):
    def continued(cache):
        return model(tokens(2, 2, seed=3), cache=cache.copy()).logits

    cache = model(tokens(2, 7), prefix_lengths=torch.tensor([4, 4])).cache
    assert len(cache.layers) == model.config.num_hidden_layers
    expected = continued(cache)
    copies = [cache.copy(), copy.deepcopy(cache)]
    for layer in cache.layers:
        CHANGES[change](layer)
    assert not torch.allclose(continued(cache), expected, atol=1e-3)
    for twin in copies:
        assert torch.equal(continued(twin), expected)
    for index, layer in enumerate(copies[0].layers):
        cache.layers[index] = layer
    close(continued(cache), expected)


@torch.no_grad()
def test_a_state_has_names_and_refuses_another_shape():
    model = tiny("ssm")
    cache = model(tokens(2, 7)).cache
    layer = cache.layers[-1]
    assert layer.names == ("tail", "matrix")
    assert repr(layer) == "SSMState(tail=[2, 3, 68], matrix=[2, 6, 5, 8])"
    matrix = layer.matrix
    before = matrix.clone()
    twin = cache.copy()  # taken after the tensor was handed out
    matrix[:, 0] = 0
    cache.layers[-1].matrix *= 2
    assert torch.equal(layer.matrix, torch.cat([0 * before[:, :1], 2 * before[:, 1:]], dim=1))
    assert torch.equal(twin.layers[-1].matrix, before)
    with pytest.raises(ValueError, match=r"`matrix` has shape \(2, 6, 5, 8\)"):
        layer.matrix = before[:, :2]
    with pytest.raises(AttributeError, match="no 'keys'"):
        layer.keys = before
    assert len(type(cache)().layers) == 0
