"""Both models under transformers' Trainer."""

import itertools

import pytest
import torch
from helpers import FIXTURES, KINDS, byte_tokenizer, close, tiny, tiny_config, tokens
from torch.nn import functional as F
from training_helpers import (
    DOCUMENTS,
    logged,
    same_weights,
    trainable,
    trainer_for,
)
from transformers import AutoModelForCausalLM

from read_twice import DataCollatorForJRT, DataCollatorForSFT, JRTForCausalLM

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"packing": True, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_the_update_does_not_depend_on_how_it_is_computed(kind, options, tmp_path):
    options, model = dict(options), trainable(kind)
    collator = DataCollatorForJRT(model.config, packing=options.pop("packing", False))
    plain, other = trainer_for(trainable(kind), tmp_path), trainer_for(model, tmp_path, collator, **options)
    plain.train()
    other.train()
    close(logged(other), logged(plain))
    same_weights(other.model, plain.model)
    assert not torch.equal(model.lm_head.weight, trainable(kind).lm_head.weight)


@every_kind
def test_models_learn_from_their_initialisation(kind, tmp_path):
    torch.manual_seed(0)
    config = tiny_config(kind, initializer_range=0.02, tie_word_embeddings=True, mask_token_id=63)
    options = {"optim": "adamw_torch", "learning_rate": 2e-2, "max_steps": 40, "max_grad_norm": 1}
    trainer = trainer_for(AutoModelForCausalLM.from_config(config), tmp_path, **options)
    trainer.train()
    assert 3.5 < logged(trainer)[0] < 4.8
    assert logged(trainer)[-1] < 1.5


def test_decay_parameters_get_no_weight_decay(tmp_path):
    model = tiny("ssm")
    decayed = " ".join(trainer_for(model, tmp_path).get_decay_parameter_names(model))
    assert "in_proj" in decayed
    assert "A_log" not in decayed
    assert "dt_bias" not in decayed


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *itertools.product(KINDS, ["reference", "torch", "cpu"]),
        *(pytest.param(kind, "triton", marks=pytest.mark.triton) for kind in ("jrt", "ssm")),
    ],
    indirect=["backend"],
)
def test_bfloat16_autocast(kind, backend):
    model = trainable(kind).train()
    documents = DOCUMENTS[1:2] if backend == "triton" else DOCUMENTS[:3]  # its interpreter takes seconds a row
    batch = DataCollatorForJRT(model.config)(documents)
    exact = model(**batch).loss
    with torch.autocast("cpu", torch.bfloat16):
        output = model(**batch)
    assert output.logits.dtype == torch.bfloat16
    close(output.loss, exact, 1e-2)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (output.loss, exact))
    assert F.cosine_similarity(*(torch.cat([g.flatten() for g in each]) for each in gradients), dim=0) > 0.99


@every_kind
def test_predict_returns_logits_with_the_cache_on(kind, tmp_path):
    predictions = trainer_for(trainable(kind), tmp_path, use_cache=True).predict(DOCUMENTS).predictions
    assert predictions.shape == (8, 30, 64)


@pytest.mark.parametrize("tied", [False, True])
@every_kind
def test_a_trained_model_saves_and_reloads(kind, tied, tmp_path):
    model = tiny(kind, tie_word_embeddings=tied, mask_token_id=63)
    trainer = trainer_for(model, tmp_path, max_steps=1)
    trainer.train()
    trainer.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    same_weights(loaded, model, 0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("left_pad", [False, True])
def test_fine_tuning_without_left_padding_turns_it_off(left_pad, tmp_path):
    model = JRTForCausalLM.from_pretrained(FIXTURES / "jrt-tiny")
    collator = DataCollatorForSFT(byte_tokenizer(), left_pad_for=model.config if left_pad else None)
    data = [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}]
    trainer = trainer_for(model, tmp_path, collator, data=data)
    trainer.train()
    trainer.save_model()
    saved = JRTForCausalLM.from_pretrained(tmp_path).generation_config
    assert saved.prefix_strategy == ("left_pad" if left_pad else "none")


@every_kind
@pytest.mark.parametrize("backend", ["torch", "cpu"], indirect=True)
def test_saved_activations_grow_linearly(kind, backend):
    """The other back ends are too slow at this length, and triton saves what the native path does."""
    model, sizes = trainable(kind).train(), []
    for length in (256, 2560):
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**DataCollatorForJRT(model.config)([{"input_ids": tokens(length)}]))
        sizes.append(sum(storages.values()))
    assert 5 < sizes[1] / sizes[0] < 10.5
