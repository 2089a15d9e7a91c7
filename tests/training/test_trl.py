"""Both models under TRL's trainers."""

import math

import pytest
import torch
from helpers import byte_tokenizer, close, text_model
from peft import LoraConfig, PeftModel, get_peft_model
from training_helpers import (
    CHAT,
    DOCUMENTS,
    PAIRS,
    QUIET,
    TEXTS,
    same_weights,
    trainer_for,
)
from transformers import AutoModelForCausalLM

from read_twice import DataCollatorForJRT, DataCollatorForSFT


def sft_trainer(model, folder, data, collator=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    defaults = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "bf16": False}
    data = datasets.Dataset.from_list(data)
    arguments = trl.SFTConfig(str(folder), **QUIET | defaults | options)
    return trl.SFTTrainer(model, arguments, collator, data, data, processing_class=byte_tokenizer(chat=True))


RAW = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}


@pytest.mark.parametrize("kind", ["jrt", "mixed"])
@pytest.mark.parametrize(
    ("data", "packing", "options"),
    [(PAIRS, False, {}), (PAIRS, True, RAW), ([{"messages": CHAT}] * 2, False, RAW)],
    ids=["tokenized by trl", "packed", "chats"],
)
def test_trl_trains_and_evaluates_as_trainer_does(kind, data, packing, options, tmp_path):
    collator = DataCollatorForSFT(byte_tokenizer(chat=True), packing)
    plain = trainer_for(text_model(kind), tmp_path, collator, data=data, remove_unused_columns=False)
    trl = sft_trainer(text_model(kind), tmp_path, data, collator, **options)
    for trainer in (plain, trl):
        trainer.train()
    same_weights(trl.model, plain.model, 1e-3)
    assert trl.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-3)


def test_trl_packing_keeps_documents_apart(tmp_path):
    plain, packed = (sft_trainer(text_model("ssm"), tmp_path, PAIRS, packing=on, max_steps=1) for on in (False, True))
    for trainer in (plain, packed):
        trainer.train()
    assert len(packed.train_dataset) == 1
    same_weights(packed.model, plain.model, 1e-4)


def test_trl_cannot_silently_drop_the_masked_loss(tmp_path):
    model = text_model("jrt", mask_token_id=263)
    with pytest.raises(ValueError, match="skips that head"):
        sft_trainer(model, tmp_path, DOCUMENTS, DataCollatorForJRT(model.config), **RAW).train()


def test_the_cures_that_the_error_names_work(tmp_path):
    chats = pytest.importorskip("datasets").Dataset.from_list([{"messages": CHAT}] * 2)
    for data in (TEXTS[:2], chats.to_list()):
        with pytest.raises(ValueError, match="cannot tell where a prompt ends") as error:
            sft_trainer(text_model("jrt"), tmp_path, data).train()
    assert "DataCollatorForJRT(model.config, mlm_probability=0)" in str(error.value)
    assert "dict(prompt=r['messages'][:-1], completion=r['messages'][-1:])" in str(error.value)
    pairs = chats.map(
        lambda r: {"prompt": r["messages"][:-1], "completion": r["messages"][-1:]}, remove_columns="messages"
    )
    unmasked = DataCollatorForJRT(text_model("jrt").config, mlm_probability=0)
    for data, collator in ((TEXTS[:2], unmasked), (pairs.to_list(), None)):
        trainer = sft_trainer(text_model("jrt"), tmp_path, data, collator)
        trainer.train()
        assert not torch.equal(encoder_weight(trainer.model), encoder_weight(text_model("jrt")))


def encoder_weight(model):
    return next(weight for name, weight in model.named_parameters() if "encoder_v_proj" in name or "branch" in name)


@torch.no_grad()
def as_generated(model, prompt, completion):
    """The log-probability with which `generate` would write each token."""
    output = model.generate(
        input_ids=prompt[None],
        max_new_tokens=len(completion),
        prefix_allowed_tokens_fn=lambda _, ids: [int(completion[len(ids) - len(prompt)])],
        return_dict_in_generate=True,
        output_logits=True,
        do_sample=False,
    )
    logits = torch.cat(output.logits)[:, : model.config.unpadded_vocab_size]
    return logits.log_softmax(-1)[torch.arange(len(completion)), completion]


def check_every_score(model):
    """Compares what TRL computes in each call with `generate`, and lists the rows compared."""
    compared = []

    def check(_, args, kwargs, output):
        if not kwargs.get("fused_lm_head"):
            return
        columns = (kwargs["input_ids"], kwargs["attention_mask"] != 0, kwargs["labels"] != -100)
        for ids, real, scored, found in list(zip(*columns, output.log_probs, strict=True))[:2]:
            close(found[scored[1:]].detach(), as_generated(model, ids[real & ~scored], ids[scored]))
            compared.append(ids)

    model.register_forward_hook(check, with_kwargs=True)
    return compared


PREFERENCES = [pair | {"chosen": pair["completion"], "rejected": " no"} for pair in PAIRS[:4]]
STOCK = {
    "SFT": (PAIRS[:4], {}),
    "DPO": ([{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in PREFERENCES], {}),
    "KTO": ([pair | {"label": n % 2 == 0} for n, pair in enumerate(PAIRS[:4])], {}),
    "GRPO": ([{"prompt": pair["prompt"]} for pair in PAIRS[:4]], {"num_generations": 2, "max_completion_length": 4}),
}


def stock_trainer(name, model, folder, **parts):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data, options = STOCK[name]
    options = options | {"max_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "bf16": False}
    if name == "GRPO":
        parts["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
    arguments = getattr(trl, f"{name}Config")(str(folder), **QUIET | options)
    parts |= {"train_dataset": datasets.Dataset.from_list(data), "processing_class": byte_tokenizer()}
    return getattr(trl, f"{name}Trainer")(model, args=arguments, **parts)


def saved(kind, folder, **generation):
    model = text_model(kind)
    model.generation_config.update(**generation, allow_custom_entries=True)
    model.save_pretrained(folder / "base")
    return AutoModelForCausalLM.from_pretrained(folder / "base")


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize(
    ("kind", "generation"),
    [("jrt", {}), ("hybrid", {}), ("jrt", {"prefix_strategy": "left_pad"}), ("ssm", {"prompt_repeats": 2})],
    ids=str,
)
def test_stock_trainers_train_the_probabilities_that_generate_samples_from(name, kind, generation, tmp_path):
    model = saved(kind, tmp_path, **generation)
    trainer = stock_trainer(name, model, tmp_path)
    compared = [check_every_score(each) for each in (model, getattr(trainer, "ref_model", None)) if each is not None]
    trainer.train()
    assert all(compared)
    assert not torch.equal(model.model.embed_tokens.weight, text_model(kind).model.embed_tokens.weight)
    assert kind == "ssm" or not torch.equal(encoder_weight(model), encoder_weight(text_model(kind)))
    model.save_pretrained(tmp_path / "tuned")
    assert all(getattr(model.generation_config, key) == value for key, value in generation.items())


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_under_lora_too(name, tmp_path):
    trainer = stock_trainer(name, saved("jrt", tmp_path), tmp_path, peft_config=LoraConfig(task_type="CAUSAL_LM", r=2))
    compared = check_every_score(trainer.model)
    trainer.train()
    assert compared


@pytest.mark.parametrize(("name", "loss"), [("DPO", math.log(2)), ("KTO", 0.5)])
def test_the_reference_has_an_untrained_adapters_scale(name, loss, tmp_path):
    trained = get_peft_model(saved("ssm", tmp_path), LoraConfig(task_type="CAUSAL_LM", r=2))
    trained.scale_decay(30.0)
    trained.save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(saved("ssm", tmp_path), tmp_path / "adapter", is_trainable=True)
    trainer = stock_trainer(name, model, tmp_path)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_label_that_only_pads_the_vocabulary_is_refused(tmp_path):
    model = text_model("ssm")
    ids = torch.tensor([[5, 6, 260]])
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        model(ids, labels=ids)
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        sft_trainer(model, tmp_path, [{"input_ids": ids[0].tolist()}]).train()
    model.resize_token_embeddings(261)
    assert model(ids, labels=ids).loss.isfinite()


@pytest.mark.parametrize("options", [{"packing": True}, {"padding_free": True, "max_length": None}], ids=str)
def test_packed_prompts_are_prefixes_too(options, tmp_path):
    plain, packed = (sft_trainer(text_model("jrt"), tmp_path, PAIRS, max_steps=1, **each) for each in ({}, options))
    for trainer in (plain, packed):
        trainer.train()
    same_weights(packed.model, plain.model, 1e-4)


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("iterative", {}, "iterative"),
        ("left_pad", {"packing": True}, "Turn `packing`"),
        ("none", {"label_smoothing_factor": 0.1, "loss_type": "nll"}, "label_smoothing_factor"),
    ],
)
def test_what_one_pass_cannot_score_is_refused(strategy, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sft_trainer(saved("jrt", tmp_path, prefix_strategy=strategy), tmp_path, PAIRS, **options).train()


def test_a_reward_model_trains(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    saved("jrt", tmp_path)
    options = {"max_steps": 12, "learning_rate": 1e-2, "bf16": False}
    data, arguments = datasets.Dataset.from_list(STOCK["DPO"][0]), trl.RewardConfig(str(tmp_path), **QUIET | options)
    trainer = trl.RewardTrainer(str(tmp_path / "base"), arguments, None, data, data, byte_tokenizer())
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] == 1
    assert trainer.state.log_history[-1]["eval_loss"] < 0.05
