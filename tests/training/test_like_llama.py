"""Whatever changes Trainer's loss or batch teaches our models what it teaches a Llama, or is refused by name."""

import copy
from typing import NamedTuple

import pytest
import torch
import transformers
from helpers import byte_tokenizer, close, tiny, tiny_teacher, tokens
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from training_helpers import QUIET, same_weights

from read_twice import DataCollatorForJRT, DataCollatorForSFT

TOKENIZER, RATE = byte_tokenizer(), 0.1
SHAPES = [(9, 4), (5, 2), (12, 7), (7, 1)]  # each document's length, and its prompt's
DOCUMENTS = [(tokens(length, seed=length), prompt) for length, prompt in SHAPES]
ANSWERED = [{"input_ids": ids.tolist(), "labels": [-100] * n + ids[n:].tolist()} for ids, n in DOCUMENTS]
PLAIN = [{"input_ids": row["input_ids"]} for row in ANSWERED]
OURS, PADDING = DataCollatorForSFT(TOKENIZER), transformers.DataCollatorForSeq2Seq(TOKENIZER)
HIDES_LABELS = "`label_smoothing_factor` and `compute_loss_func`"


def flattening(**options):
    return transformers.DataCollatorWithFlattening(**options)


def padding_left(features):
    tokenizer = byte_tokenizer()
    tokenizer.padding_side = "left"
    return transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)(features)


def shifting(features):
    batch = PADDING(features)
    return {**batch, "shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


def own_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.3) / num_items_in_batch


class Case(NamedTuple):
    collator: object = PADDING
    arguments: dict = {}
    data: list = ANSWERED
    loss: object = None
    smoothing: float = 0.0
    has_lora: bool = False
    refusal: str | None = None  # by a model with an encoder


SMOOTHED, HALVES = {"label_smoothing_factor": 0.2}, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
CASES = {
    "padded": Case(),
    "padded on the left": Case(padding_left),
    "accumulated, by length": Case(arguments=HALVES | {"train_sampling_strategy": "group_by_length"}),
    "language modelling": Case(transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False), data=PLAIN),
    "shifted labels": Case(shifting, HALVES),
    "flattened": Case(flattening(return_seq_idx=True, return_flash_attn_kwargs=True)),
    "smoothed": Case(OURS, SMOOTHED | HALVES, smoothing=0.2),
    "smoothed, packed, LoRA": Case(DataCollatorForSFT(TOKENIZER, True), SMOOTHED, smoothing=0.2, has_lora=True),
    "smoothed, stock collator": Case(PADDING, SMOOTHED, smoothing=0.2, refusal=HIDES_LABELS),
    "own loss": Case(OURS, HALVES, loss=own_loss, smoothing=0.3),
    "own loss, stock collator": Case(PADDING, loss=own_loss, smoothing=0.3, refusal=HIDES_LABELS),
}


def taught_plainly(model, case):
    """One step of SGD on the next tokens of each document alone."""
    losses = []
    for ids, prompt in DOCUMENTS:
        named = prompt if case.data is ANSWERED else 0
        prefix = {} if model.config.model_type == "llama" else {"prefix_lengths": [named]}
        logits, first = model(input_ids=ids[None], **prefix).logits[0], max(named, 1)
        losses.append(
            F.cross_entropy(logits[first - 1 : -1], ids[first:], reduction="none", label_smoothing=case.smoothing)
        )
    torch.cat(losses).mean().backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    return model


def trainer(model, case, folder):
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0} | case.arguments
    arguments = transformers.TrainingArguments(str(folder), **QUIET | options)
    return transformers.Trainer(model, arguments, case.collator, case.data, compute_loss_func=case.loss)


def new_model(kind, has_lora=False):
    model = (tiny_teacher if kind == "llama" else tiny)(kind, vocab_size=264).requires_grad_(True)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2)) if has_lora else model


@pytest.mark.parametrize("kind", ["llama", "jrt", "hybrid", "ssm"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Every token has a label")
def test_the_model_learns_each_documents_next_tokens(name, kind, tmp_path):
    case = CASES[name]
    model = new_model(kind, case.has_lora)
    if case.refusal and kind in ("jrt", "hybrid"):
        with pytest.raises(ValueError, match=case.refusal):
            trainer(model, case, tmp_path).train()
        return
    before, expected = copy.deepcopy(model), taught_plainly(copy.deepcopy(model), case)
    trainer(model, case, tmp_path).train()
    same_weights(model, expected, 1e-4)
    with pytest.raises(AssertionError):
        same_weights(model, before, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"position_ids_start": 2},
        {"return_position_ids": False, "return_seq_idx": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
    ],
    ids=str,
)
def test_every_way_of_marking_documents_keeps_them_apart(model, options):
    batch = flattening(**options)(ANSWERED)
    close(model.train()(**batch).loss, model(**OURS(ANSWERED)).loss)


def test_smoothing_cannot_drop_the_masked_loss(tmp_path):
    model = tiny("jrt", mask_token_id=63)
    with pytest.raises(ValueError, match=HIDES_LABELS):
        trainer(model, Case(DataCollatorForJRT(model.config), SMOOTHED, PLAIN), tmp_path).train()


IDS = tokens(1, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"cache_params": object()}, "as `cache`"),
        ({"prefix_length": 3}, "prefix_lengths"),
        ({"perm_mask": torch.zeros(1, 8, 8)}, "perm_mask"),
        ({"attention_mask": torch.ones(1, 1, 8, 8)}, "attention_mask"),
        ({"seq_idx": torch.zeros(8)}, "seq_idx"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 7])}, "cu_seq_lens_q"),
        ({"shift_labels": IDS, "position_ids": torch.tensor([[0, 1, 2, 3, 12, 13, 14, 15]])}, "cp_size"),
        ({"shift_labels": IDS, "position_ids": torch.arange(8, 16)[None]}, "cp_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_that_would_change_the_meaning_is_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(IDS, labels=IDS.masked_fill(torch.arange(8) < 3, -100), **arguments)


def test_an_unknown_argument_is_named():
    with pytest.warns(UserWarning, match="`lables` means nothing"):
        tiny("ssm")(IDS, lables=IDS)
