"""The prefix rules: how a prefix is named, and that no loss sees it."""

import pytest
import torch
from helpers import close, tiny, tokens
from torch.nn import functional as F


@pytest.fixture
def jrt():
    return tiny("jrt", mask_token_id=63)


def after(prompt, ids):
    return ids.masked_fill(torch.arange(ids.shape[1]) < torch.tensor(prompt)[:, None], -100)


def test_the_encoder_sees_exactly_the_capped_prefix(jrt):
    ids = tokens(1, 20)
    for named, seen in ((5, 5), (18, 12)):
        before = jrt(ids, prefix_lengths=[named]).logits[0, 0]
        for place in (seen - 1, seen):
            changed = ids.clone()
            changed[0, place] += 1
            assert torch.equal(jrt(changed, prefix_lengths=[named]).logits[0, 0], before) == (place == seen)


def test_lengths_flags_and_labels_name_the_same_prefix(jrt):
    ids = tokens(2, 20)
    labels, expected = after([4, 15], ids), jrt(ids, prefix_lengths=torch.tensor([4, 15])).logits
    close(jrt(ids, prefix_mask=labels == -100).logits, expected)
    output = jrt(ids, labels=labels)
    close(output.logits, expected)
    close(output.loss, F.cross_entropy(expected[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
    close(jrt(ids, labels=ids * 0 - 100, shift_labels=F.pad(labels[:, 1:], (0, 1), value=-100)).loss, output.loss)


def test_no_prefix_is_causal_and_says_so_once(jrt, recwarn):
    ids = tokens(1, 10)
    close(jrt(ids).logits[:, :4], jrt(ids[:, :4]).logits)
    assert ["reads causally" in str(warning.message) for warning in recwarn] == [True]


def test_plain_labels_train_no_encoder_and_warn(jrt):
    ids = tokens(2, 10)
    with pytest.warns(UserWarning, match="neither used nor trained"):
        jrt.train()(ids, labels=ids).loss.backward()
    mixer = jrt.model.layers[1].mixer
    assert not mixer.encoder_v_proj.weight.grad.any()
    assert mixer.v_proj.weight.grad.any()


def test_training_without_a_prefix_names_the_collator(jrt):
    with pytest.raises(ValueError, match="DataCollatorForJRT"):
        jrt.train().model(tokens(1, 5))
    assert tiny("based").train()(tokens(1, 5)).logits.shape == (1, 5, 64)


def test_a_prefix_may_not_cover_a_supervised_token(jrt):
    ids = tokens(2, 20)
    with pytest.raises(ValueError, match="leak"):
        jrt(ids, labels=after([6, 5], ids), prefix_lengths=torch.tensor([6, 6]))
    with pytest.raises(ValueError, match="leak"):
        jrt(ids, labels=ids, prefix_mask=after([3, 3], ids) == -100)
    # The cap is what the encoder sees.
    assert jrt(ids, labels=after([12, 12], ids), prefix_lengths=torch.tensor([20, 12])).loss.isfinite()


def test_masked_targets_add_the_papers_loss(jrt):
    clean = tokens(2, 16)
    masked = torch.zeros_like(clean, dtype=torch.bool)
    masked[0, [1, 7]] = masked[1, 3] = True
    ids, targets, labels = clean.masked_fill(masked, 63), clean.masked_fill(~masked, -100), after([8, 8], clean)
    output = jrt(ids, labels=labels, mlm_targets=targets)
    ntp = F.cross_entropy(output.logits[:, 7:-1].flatten(0, 1), clean[:, 8:].flatten())
    mlm = F.cross_entropy(output.logits[masked], clean[masked])
    close(torch.stack([output.loss, output.ntp_loss, output.mlm_loss]), torch.stack([(ntp + mlm / 4) / 1.25, ntp, mlm]))
    with pytest.raises(ValueError, match="mask_token_id"):
        jrt(clean, labels=labels, mlm_targets=targets)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prefix_lengths": torch.tensor([9, 2])}, "exceeds the real tokens"),
        ({"prefix_lengths": torch.tensor([-1, 2])}, "negative"),
        ({"prefix_lengths": torch.tensor([1.5, 2])}, "one integer"),
        ({"prefix_lengths": torch.tensor([1, 2, 3])}, "one integer"),
        ({"prefix_mask": torch.eye(2, 8)}, "unbroken start"),
        ({"prefix_mask": torch.ones(2, 8), "prefix_lengths": [1, 1]}, "not both"),
        ({"prefix_lengths": [1, 1], "position_ids": torch.arange(8)[None] % 4}, "use `prefix_mask`"),
        ({"attention_mask": torch.ones(2, 7)}, "`attention_mask` has shape"),
    ],
)
def test_bad_arguments_are_named(jrt, arguments, message):
    with pytest.raises(ValueError, match=message):
        jrt(tokens(2, 8), **arguments)


def test_a_cache_keeps_its_prefix(jrt):
    cache = jrt(tokens(1, 6), prefix_lengths=[6]).cache
    with pytest.raises(ValueError, match="already fixed"):
        jrt(tokens(1, 4), cache=cache, prefix_lengths=[4])
    close(jrt(tokens(1, 4), cache=cache.copy(), prefix_lengths=[6]).logits, jrt(tokens(1, 4), cache=cache).logits)


def test_the_official_mask_is_ignored_row_by_row(jrt):
    ids, prefix = tokens(2, 14), torch.tensor([12, 13])
    plain = jrt(ids, prefix_lengths=prefix).logits
    masked = jrt(ids, prefix_lengths=prefix, official_mask=(torch.arange(14) >= 3).expand(2, 14)).logits
    assert not torch.allclose(masked[0], plain[0], atol=1e-3)
    assert torch.equal(masked[1], plain[1])
