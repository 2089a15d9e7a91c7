"""The callbacks, under the real Trainer."""

import pytest
import torch
from helpers import close, tokens
from peft import LoraConfig, get_peft_model
from training_helpers import DOCUMENTS, logged, same_weights, trainable, trainer_for

from read_twice import (
    DataCollatorForJRT,
    DecayScheduleCallback,
    JRTCallback,
    MemoryLengthCallback,
    memory_lengths,
)


def test_both_parts_of_the_loss_are_logged(tmp_path):
    model = trainable("jrt")
    collator = DataCollatorForJRT(model.config, prefix_length=10)
    data = [{"input_ids": row} for row in tokens(8, 20).tolist()]
    trainer = trainer_for(model, tmp_path, collator, [JRTCallback(collator)], data, eval_strategy="epoch")
    trainer.train()
    for stage in ("", "eval_"):
        parts = logged(trainer, f"{stage}ntp_loss") + 0.25 * logged(trainer, f"{stage}mlm_loss")
        close(logged(trainer, f"{stage}loss"), parts / 1.25)
    assert collator.epoch == 1


def test_batches_without_masks_do_not_dilute_the_masked_loss(tmp_path):
    model = trainable("jrt")
    collator = DataCollatorForJRT(model.config, prefix_length=10, prefix_share=0.5)
    data = [{"input_ids": row} for row in tokens(8, 20).tolist()]
    losses = torch.stack([model(**collator([row])).mlm_loss.detach() for row in data])
    assert 0 < losses.count_nonzero() < len(data)
    options = {"per_device_train_batch_size": 1, "max_steps": 8, "logging_steps": 8, "learning_rate": 0}
    trainer = trainer_for(model, tmp_path, collator, [JRTCallback(collator)], data, **options)
    trainer.train()
    close(logged(trainer, "mlm_loss")[0], losses[losses != 0].mean())


def rates(model):
    return torch.stack([block.mixer.gate_bias.A_log.detach() for block in model.model.layers])


def test_the_callback_measures_real_tokens_only(tmp_path):
    model, callback = trainable("ssm"), MemoryLengthCallback(per_head=True)
    decay = sum(len(row["input_ids"]) / memory_lengths(model, torch.tensor([row["input_ids"]])) for row in DOCUMENTS)
    trainer = trainer_for(model, tmp_path, callbacks=[callback], gradient_checkpointing=True)
    trainer.train()
    close(callback.history[1], sum(len(row["input_ids"]) for row in DOCUMENTS) / decay)
    close(logged(trainer, "memory_length_layer1_head2")[0], callback.history[1][1, 2])
    assert len(logged(trainer, "memory_length_median")) == 2


def test_the_schedule_moves_the_gates(tmp_path):
    model = trainable("ssm")
    schedule = DecayScheduleCallback(0.01, 4.0, fraction=0.5, heads=[1])
    trainer = trainer_for(model, tmp_path, callbacks=[schedule], learning_rate=0, max_steps=4)
    trainer.train()
    close(logged(trainer, "decay_scale"), torch.tensor([0.2, 4, 4, 4]))
    close(rates(model) - rates(trainable("ssm")), torch.tensor([[1, 4.0, 1, 1, 1, 1]] * 2).log())


def test_a_function_holds_the_gate_weak_and_then_tightens_it(tmp_path):
    def tightened(progress):
        return 0.003 * (0.1 / 0.003) ** min(1, max(0, (progress - 0.4) / 0.4))

    model = trainable("ssm")
    trainer = trainer_for(model, tmp_path, learning_rate=0, max_steps=5)
    trainer.add_callback(DecayScheduleCallback(tightened))
    trainer.train()
    assert logged(trainer, "decay_scale").tolist() == pytest.approx([0.003, 0.003, 0.0003**0.5, 0.1, 0.1])
    close(rates(model) - rates(trainable("ssm")), torch.full((2, 6), 0.1).log())


@pytest.mark.parametrize("adapter", [None, {}, {"modules_to_save": ["gate_bias"]}], ids=str)
def test_a_schedule_resumes_where_it_was(adapter, tmp_path):
    def run(folder, checkpoint=None):
        model = trainable("ssm") if adapter is None else get_peft_model(trainable("ssm"), LoraConfig(**adapter))
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        trainer_for(model, folder, callbacks=[DecayScheduleCallback(0.01, 0.5)], **options).train(checkpoint)
        return model

    whole, resumed = run(tmp_path / "a"), run(tmp_path / "b", str(tmp_path / "a" / "checkpoint-2"))
    same_weights(resumed, whole)
    assert resumed.config.decay_scales == whole.config.decay_scales == ([[0.5] * 6] * 2 if adapter is None else None)
    if adapter == {}:
        close(rates(resumed.merge_and_unload()) - rates(trainable("ssm")), torch.full((2, 6), 0.5).log())


def test_memory_lengths_are_logged_under_an_adapter_on_a_scaled_base(tmp_path):
    base, meter = trainable("ssm"), MemoryLengthCallback()
    base.scale_decay(0.1)
    trainer_for(get_peft_model(base, LoraConfig()), tmp_path, callbacks=[meter]).train()
    assert meter.history[1].shape == (2, 6)
    assert not any(module._forward_hooks for module in base.modules())
