import pytest
import torch
from helpers import FIXTURES, KINDS, byte_tokenizer, close, text_model, tiny, tokens
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from training_helpers import same_weights, trainer_for
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    pipeline,
)

from read_twice import GatedSSMForSequenceClassification, JRTForSequenceClassification

HEADS = [AutoModelForSequenceClassification, AutoModelForTokenClassification]
every_head, IDS = pytest.mark.parametrize("auto", HEADS), tokens(2, 9)


def classifier(auto, kind, folder, **options):
    text_model(kind, pad_token_id=258).save_pretrained(folder)
    torch.manual_seed(0)
    return auto.from_pretrained(folder, num_labels=3, **options)


@every_head
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_head_scores_the_whole_input_as_a_prefix_however_it_is_padded(auto, kind, tmp_path):
    model, is_pooled = classifier(auto, kind, tmp_path), auto is AutoModelForSequenceClassification
    hidden = text_model(kind).model(IDS, prefix_lengths=[9, 9]).last_hidden_state
    expected = model.score(hidden[:, -1] if is_pooled else hidden)
    close(model(IDS).logits, expected)
    close(model(inputs_embeds=model.model.embed_tokens(IDS)).logits, expected)
    padded = torch.nn.functional.pad(IDS, (2, 3), value=258)
    for found, start in ((model(padded, padded != 258).logits, 2), (model(padded[:, 2:]).logits, 0)):
        close(found if is_pooled else found[:, start : start + 9], expected)


@every_head
@pytest.mark.parametrize("kind", ["jrt", "ssm"])
def test_a_classifier_learns_saves_and_runs_in_a_pipeline(auto, kind, tmp_path):
    model, tokenizer = classifier(auto, kind, tmp_path / "base"), byte_tokenizer()
    is_pooled, texts = auto is AutoModelForSequenceClassification, ["ab", "bca", "cabb"]
    data = [{**tokenizer(text), "labels": n if is_pooled else [n] * len(text)} for n, text in enumerate(texts)]
    collator = (DataCollatorWithPadding if is_pooled else DataCollatorForTokenClassification)(tokenizer)
    trainer = trainer_for(model, tmp_path, collator, data=data, optim="adamw_torch", learning_rate=2e-2, max_steps=15)
    trainer.train()
    trainer.save_model()
    task = "text-classification" if is_pooled else "token-classification"
    found = pipeline(task, auto.from_pretrained(tmp_path), tokenizer=tokenizer, device="cpu")(texts)
    assert [each["label"] if is_pooled else each[-1]["entity"] for each in found] == ["LABEL_0", "LABEL_1", "LABEL_2"]


def test_accumulation_gives_the_update_of_one_batch(tmp_path):
    data, models = [{"input_ids": row, "labels": n} for n, row in enumerate(IDS.tolist())], []
    for options in ({}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}):
        models.append(classifier(HEADS[0], "jrt", tmp_path))
        trainer_for(models[-1], tmp_path, DataCollatorWithPadding(byte_tokenizer()), data=data, **options).train()
    same_weights(*models, 1e-4)


def test_only_the_head_of_another_task_may_be_missing(tmp_path):
    classifier(HEADS[0], "ssm", tmp_path / "base").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="missing: lm_head"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="ignore_mismatched_sizes"):
        HEADS[0].from_pretrained(tmp_path, num_labels=5)
    assert HEADS[0].from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)(IDS).logits.shape == (2, 5)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: weights[name] for name in weights if name != "score.weight"}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="missing: score"):
        HEADS[0].from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("cls", "name"), [(JRTForSequenceClassification, "jrt-tiny"), (GatedSSMForSequenceClassification, "mamba2-tiny")]
)
def test_an_official_checkpoint_gets_a_head(cls, name):
    assert cls.from_pretrained(FIXTURES / name, num_labels=4)(IDS).logits.shape == (2, 4)


def test_an_adapter_carries_the_head_and_the_scale(tmp_path):
    model = get_peft_model(classifier(HEADS[0], "ssm", tmp_path / "base"), LoraConfig(task_type="SEQ_CLS", r=2))
    model.scale_decay(9.0)
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(HEADS[0].from_pretrained(tmp_path / "base", num_labels=3), tmp_path / "adapter")
    close(loaded(input_ids=IDS).logits, model.eval()(input_ids=IDS).logits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"prefix_lengths": [2, 2]}, "prefix_lengths"), ({"position_ids": torch.arange(9)[None] % 5}, "pack several")],
)
def test_what_a_classifier_cannot_honour_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        JRTForSequenceClassification(tiny("jrt").config)(IDS, **arguments)
