import pytest
import torch

from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.training.data.masking import MaskingOptions, TokenMasker
from tests.training.task_setups import get_tokenizer

ROW_COUNT = 4000


def mask_repeated_text(masks_end_token=False, **options):
    """Masks copies of one text of 12 tokens, each with its own seed."""
    tokenizer = get_tokenizer()
    text_ids = tokenizer.convert_tokens_to_ids(["[CLS]", *["red"] * 12, "[SEP]", "[PAD]"])
    input_ids = torch.tensor(text_ids).repeat(ROW_COUNT, 1)
    masker = TokenMasker(tokenizer, MaskingOptions(**options), masks_end_token)
    result = masker(input_ids, torch.arange(ROW_COUNT))
    return masker, input_ids, result["masked_input_ids"], result["labels"]


@pytest.mark.parametrize("masks_end_token", [False, True])
@pytest.mark.parametrize("probability", [0.0, 0.15, 0.5, 1.0])
def test_each_maskable_position_is_selected_with_the_given_probability(probability, masks_end_token):
    masker, input_ids, masked_ids, labels = mask_repeated_text(masks_end_token, probability=probability)
    is_selected = labels != IGNORE_INDEX
    expected = [0, *[probability] * 12, probability * masks_end_token, 0]
    assert is_selected.double().mean(0).tolist() == pytest.approx(expected, abs=0.03)
    assert not is_selected[:, [0, -1]].any()
    assert torch.equal(labels[is_selected], input_ids[is_selected])
    assert torch.equal(masked_ids[~is_selected], input_ids[~is_selected])
    assert is_selected.sum(1).max() <= masker.count_max_targets(14)


@pytest.mark.parametrize(("always_use_mask_token", "expected"), [(False, [0.8, 0.1]), (True, [1, 0])])
def test_ratios_of_mask_tokens_and_unchanged_tokens(always_use_mask_token, expected):
    masker, input_ids, masked_ids, labels = mask_repeated_text(always_use_mask_token=always_use_mask_token)
    is_selected = labels != IGNORE_INDEX
    replacements = masked_ids[is_selected]
    is_mask, is_unchanged = replacements == masker.mask_token_id, replacements == input_ids[is_selected]
    tolerance = 0 if always_use_mask_token else 0.015
    assert [is_mask.double().mean(), is_unchanged.double().mean()] == pytest.approx(expected, abs=tolerance)
    assert set(replacements[~is_mask].tolist()).isdisjoint(get_tokenizer().all_special_ids)
