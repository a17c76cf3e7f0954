"""UniVL's encoders, masks and objectives."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BertConfig, BertForMaskedLM

from mapvl.modeling import UniVLConfig, UniVLForConditionalGeneration, UniVLForPreTraining, UniVLModel
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.modeling.text_inputs import build_text_inputs, move_padding_left
from mapvl.training.initialization.bert import convert_bert_for_univl
from tests.helpers import make_inputs_with_special_tokens, make_tiny_univl_config, perturb_weights, select_unpadded_row

close = torch.testing.assert_close


def compute_all_token_logits(model, inputs, input_ids, is_causal):
    """Returns the logits (batch_size, length, vocab_size) at every token."""
    text_inputs = build_text_inputs(input_ids, inputs["attention_mask"], is_causal=is_causal)
    visual_cache = model.build_visual_kv_cache(model.encode_image(inputs["pixel_values"]))
    return text_inputs.tokens.unpack(model.compute_token_logits(text_inputs, visual_cache))


def assert_no_future_token_leakage(model, inputs):
    ids = inputs["input_ids"]
    causal = torch.tensor([True, False, True], device=ids.device)
    for cut in (1, 4, 7):
        changed = torch.cat([ids[:, :cut], ids[:, cut:].flip(0)], dim=1)
        changed[1, cut:-1] = 5
        before, after = (compute_all_token_logits(model.univl, inputs, texts, causal) for texts in (ids, changed))
        close(before[causal, :cut], after[causal, :cut], rtol=0, atol=0)
        assert not torch.allclose(before[1, :cut], after[1, :cut])  # The bidirectional row attends to the change.
        before, after = (model(**inputs | {"input_ids": texts}).logits for texts in (ids, changed))
        close(before[:, :cut], after[:, :cut], rtol=0, atol=0)  # Step cut - 1 predicts the first changed token.
        assert not torch.allclose(before[:, cut], after[:, cut])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_causal_positions_do_not_attend_to_future_tokens(implementation, backend, dtype):
    model = perturb_weights(
        UniVLForConditionalGeneration(make_tiny_univl_config(attn_implementation=implementation))
    ).to(dtype)
    with sdpa_kernel(backend), torch.no_grad():
        assert_no_future_token_leakage(model, make_inputs_with_special_tokens((10, 10, 10)))


def test_without_the_image_the_two_encoders_are_bert():
    sizes = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    bert = perturb_weights(BertForMaskedLM(BertConfig(**sizes, num_hidden_layers=4, max_position_embeddings=32)))
    model, inputs = UniVLModel(make_tiny_univl_config()).eval(), make_inputs_with_special_tokens()
    missing, _ = model.load_state_dict(convert_bert_for_univl(bert.state_dict(), 2), strict=False)
    assert all(".cross_attention." in name for name in missing if name.startswith(("text_tower", "fusion", "mlm_head")))
    for layer in model.fusion.layers:
        layer.cross_attention.forward = lambda hidden, *_: hidden
    is_token = inputs["attention_mask"].bool()
    expected = bert(inputs["input_ids"], inputs["attention_mask"]).logits
    close(compute_all_token_logits(model, inputs, inputs["input_ids"], False)[is_token], expected[is_token])


def test_default_config_matches_paper():
    with torch.device("meta"):
        model = UniVLModel(UniVLConfig())
    assert len(model.image_tower.backbone.layers) == 12
    assert [layer.cross_attention is not None for layer in (*model.text_tower.layers, *model.fusion.layers)] == [
        0
    ] * 6 + [1] * 6
    assert round(model.num_parameters() / 1e6) == 210  # as ALBEF


def test_batched_outputs_match_single_outputs_for_either_padding_side():
    model, inputs = (
        perturb_weights(UniVLModel(make_tiny_univl_config(text_mean_share=0.5))),
        make_inputs_with_special_tokens(),
    )
    left = inputs | dict(
        zip(("input_ids", "attention_mask"), move_padding_left(*list(inputs.values())[1:], 1), strict=True)
    )
    for batch in (inputs, left):
        alone = [select_unpadded_row(inputs, row) for row in range(4)]
        close(model.match(**batch).logits, torch.cat([model.match(**one).logits for one in alone]))
        close(model(**batch).logits_per_image.diag(), torch.cat([model(**one).logits_per_image[0] for one in alone]))


def test_encoded_states_give_same_outputs_as_raw_inputs():
    model, inputs = perturb_weights(UniVLModel(make_tiny_univl_config())), make_inputs_with_special_tokens()
    mask, pairs = inputs["attention_mask"], torch.tensor([[3, 0], [1, 2], [3, 1]])
    states = {"image_states": model.encode_image(inputs["pixel_values"]), "attention_mask": mask}
    states["text_states"] = model.encode_text(inputs["input_ids"], mask)
    close(model(**states).logits_per_image, model(**inputs).logits_per_image)
    selected = {name: values[pairs[:, int(name != "pixel_values")]] for name, values in inputs.items()}
    close(model.match(**states, pairs=pairs).logits, model.match(**selected).logits)


def make_univl_batch():
    inputs = make_inputs_with_special_tokens()
    is_masked = (torch.arange(7) % 2 == 1) & inputs["attention_mask"].bool()
    return inputs | {
        "masked_input_ids": inputs["input_ids"].masked_fill(is_masked, 3),
        "labels": inputs["input_ids"].masked_fill(~is_masked, IGNORE_INDEX),
        "is_causal": torch.tensor([True, False, False, True]),
        "pairs": torch.tensor([[0, 0], [1, 2], [3, 3], [0, 1]]),
    }


def test_pretraining_losses_match_separate_passes():
    model, batch = perturb_weights(UniVLForPreTraining(make_tiny_univl_config())), make_univl_batch()
    inputs, base = {name: batch[name] for name in ("pixel_values", "input_ids", "attention_mask")}, model.univl
    logits, rows = base(**inputs).logits_per_image, torch.arange(4)
    token_logits = compute_all_token_logits(base, inputs, batch["masked_input_ids"], batch["is_causal"])
    expected = {
        "contrastive": (F.cross_entropy(logits, rows) + F.cross_entropy(logits.T, rows)) / 2,
        "itm": F.cross_entropy(base.match(**inputs, pairs=batch["pairs"]).logits, torch.tensor([1, 0, 1, 0])),
        "mlm": F.cross_entropy(token_logits.flatten(0, 1), batch["labels"].flatten()),
    }
    output = model(**batch)
    close(output.losses, expected)
    close(output.loss, sum(expected.values()))


def test_pseudo_masks_make_causal_rows_predict_every_token():
    model, batch = perturb_weights(UniVLForPreTraining(make_tiny_univl_config(pseudo_masks=True))), make_univl_batch()
    captioner, inputs = UniVLForConditionalGeneration(model.config).eval(), dict(list(batch.items())[:3])
    captioner.load_state_dict(model.state_dict())
    expected = captioner(**inputs, labels=inputs["input_ids"]).loss
    close(model(**batch | {"is_causal": torch.ones(4, dtype=torch.bool)}).losses["mlm"], expected)


@pytest.mark.parametrize("pseudo_masks", [False, True])
def test_each_loss_decreases_when_overfitting_one_batch(pseudo_masks):
    config = make_tiny_univl_config(pseudo_masks=pseudo_masks, dropout=0.0, initializer_range=0.05)
    model, batch = UniVLForPreTraining(config), make_univl_batch()
    optimizer, first = torch.optim.Adam(model.parameters(), 3e-3), model(**batch).losses
    for _ in range(80):
        optimizer.zero_grad()
        (output := model(**batch)).loss.backward()
        optimizer.step()
    assert all(output.losses[name] < first[name] / 4 for name in ("contrastive", "itm", "mlm"))
