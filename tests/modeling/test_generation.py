"""Decoding by appended [MASK], and the ranking of closed sets."""

import pytest
import torch
import torch.nn.functional as F
from transformers import GenerationConfig

from mapvl.modeling import UniVLForConditionalGeneration, UniVLForQuestionAnswering, UntrainedPartError
from mapvl.modeling.generation import TextBatch
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.modeling.modeling_univl import pad_token_ids
from tests.helpers import make_inputs_with_special_tokens, make_tiny_univl_config, perturb_weights, select_unpadded_row
from tests.modeling.test_univl import compute_all_token_logits

CLS, PAD, SEP, MASK = range(4)
SEARCHES = [{"num_beams": 1}, {}, {"num_beams": 3, "num_return_sequences": 2}]


@pytest.fixture
def model():
    model = perturb_weights(UniVLForConditionalGeneration(make_tiny_univl_config()))
    with torch.no_grad():
        model.univl.mlm_head.decoder.bias[[CLS, PAD, MASK]] = -100
        model.univl.mlm_head.decoder.bias[SEP] += 1.5  # Some captions end early, and some do not.
    return model


def make_prompted_model(template_ids=([], [50, 51, 52]), num_labels=30):
    """Returns a VQA model whose labels have one to four tokens, and often a common prefix."""
    ids = {(*torch.randint(5, 11, (1 + row % 4,)).tolist(), SEP) for row in range(num_labels)}
    values = {"label_token_ids": [list(row) for row in sorted(ids)], "num_labels": len(ids), "task": "vqa"}
    prompt = {"method": "lcp", "first_prompt_id": 50, "prompt_length": 3, "template_ids": list(template_ids)}
    return perturb_weights(UniVLForQuestionAnswering(make_tiny_univl_config(**values, **prompt)))


def compute_appended_mask_logits(model, image, tokens):
    """Returns the logits of an appended [MASK] from a full pass, as the paper describes decoding."""
    ids = torch.tensor([[*tokens, MASK]])
    return compute_all_token_logits(
        model.univl, {"pixel_values": image, "attention_mask": torch.ones_like(ids)}, ids, True
    )[0, -1]


def strip_special_tokens(sequences):
    return [[token for token in row if token not in (PAD, SEP)] for row in sequences.tolist()]


def test_greedy_decoding_matches_literal_loop(model):
    images = torch.randn(6, 3, 32, 32)
    expected = []
    for image in images:
        tokens = [CLS]
        while (
            len(tokens) <= 10
            and (token := int(compute_appended_mask_logits(model, image[None], tokens).argmax())) != SEP
        ):
            tokens.append(token)
        expected.append(tokens)
    assert strip_special_tokens(model.generate(pixel_values=images, num_beams=1, max_new_tokens=10)) == expected
    assert len({tuple(tokens) for tokens in expected}) > 1


@pytest.mark.parametrize("search", [*SEARCHES, {"do_sample": True, "num_return_sequences": 3}])
def test_cached_decoding_equals_uncached(model, search):
    inputs, outputs = make_inputs_with_special_tokens(), []
    for use_cache in (True, False):
        torch.manual_seed(1)
        outputs.append(
            model.generate(**inputs, **search, use_cache=use_cache, return_dict_in_generate=True, output_logits=True)
        )
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("templated", [False, True])
def test_batch_of_unequal_prompts_equals_its_items(model, search, templated):
    model, inputs = make_prompted_model() if templated else model, make_inputs_with_special_tokens()
    alone = [
        row
        for index in range(4)
        for row in strip_special_tokens(model.generate(**select_unpadded_row(inputs, index), **search))
    ]
    assert strip_special_tokens(model.generate(**inputs, **search)) == alone


def test_prefix_is_continued_and_keeps_its_padded_length(model):
    inputs = make_inputs_with_special_tokens()
    output = model.generate(**inputs, min_new_tokens=2, max_new_tokens=2)
    assert strip_special_tokens(output[:, :7]) == strip_special_tokens(inputs["input_ids"])
    assert output.shape == (4, 9)
    assert model.generate(**inputs, min_length=10, max_length=10).shape == (4, 10)
    settings = GenerationConfig(min_new_tokens=3, max_new_tokens=3, num_beams=2)
    assert model.generate(**inputs, generation_config=settings).shape == (4, 10)


def test_five_beams_share_one_projection_of_the_image(model):
    calls, attention = [], model.univl.fusion.layers[0].cross_attention.sublayer
    attention.key.register_forward_hook(lambda _, inputs, __: calls.append(("keys", len(inputs[0]))))
    attention.query.register_forward_hook(lambda _, inputs, __: calls.append(("queries", len(inputs[0]))))
    model.generate(pixel_values=torch.randn(2, 3, 32, 32), min_new_tokens=3, max_new_tokens=3)
    assert calls == [("keys", 2), ("queries", 2 * 2), *[("queries", 2 * 5 * 2)] * 2]


def test_finished_beam_searches_are_not_computed(model):
    rows, images = [], torch.randn(8, 3, 32, 32)
    model.univl.mlm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    alone = [strip_special_tokens(model.generate(pixel_values=image[None], length_penalty=0.0))[0] for image in images]
    work_alone = sum(rows)
    rows.clear()
    assert strip_special_tokens(model.generate(pixel_values=images, length_penalty=0.0)) == alone
    assert sum(rows) == work_alone
    assert rows[-1] < max(rows)


def test_one_image_serves_many_prompts():
    model, inputs = make_prompted_model(), make_inputs_with_special_tokens()
    one, repeated = (inputs | {"pixel_values": inputs["pixel_values"][:1].repeat(n, 1, 1, 1)} for n in (1, 4))
    assert torch.equal(model.generate(**one), model.generate(**repeated))
    torch.testing.assert_close(model(**one).logits, model(**repeated).logits)
    with pytest.raises(ValueError, match="num_images=2 and num_texts=4"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:2]})


def test_teacher_forcing_matches_decoding(model):
    inputs = make_inputs_with_special_tokens()
    logits, losses = model(**inputs).logits, []
    for row in range(4):
        tokens = select_unpadded_row(inputs, row)["input_ids"][0].tolist()
        for step in range(1, len(tokens)):
            expected = compute_appended_mask_logits(model, inputs["pixel_values"][row, None], tokens[:step])
            torch.testing.assert_close(logits[row, step - 1], expected, rtol=1e-4, atol=1e-4)
            losses.append(F.cross_entropy(expected, torch.tensor(tokens[step])))
    torch.testing.assert_close(model(**inputs, labels=inputs["input_ids"]).loss, torch.stack(losses).mean())


@pytest.mark.parametrize("template", [([], [50, 51, 52]), ([50, 51, 52], [])])
def test_closed_set_is_ranked_by_exact_likelihood(template):
    model, inputs = make_prompted_model(template, num_labels=12), make_inputs_with_special_tokens((6, 3))
    expected = torch.zeros(2, model.config.num_labels)
    for row, question in enumerate(strip_special_tokens(inputs["input_ids"])):
        prompt, image = [CLS, *template[0], *question[1:], *template[1]], inputs["pixel_values"][row, None]
        for column, label in enumerate(model.config.label_token_ids):
            for step, token in enumerate(label):
                expected[row, column] += compute_appended_mask_logits(model, image, prompt + label[:step]).log_softmax(
                    0
                )[token]
    torch.testing.assert_close(model(**inputs).logits, expected)

    labels = torch.tensor([4, 1])
    answers = pad_token_ids([model.config.label_token_ids[label] for label in labels])
    loss = -expected[[0, 1], labels].sum() / (answers != IGNORE_INDEX).sum()
    torch.testing.assert_close([model(**inputs, labels=labels).loss, model(**inputs, labels=answers).loss], [loss] * 2)


@pytest.mark.parametrize("seed", range(4))
def test_best_only_keeps_best_label_and_returns_upper_bounds(seed):
    torch.manual_seed(seed)
    model, inputs = make_prompted_model(num_labels=80), make_inputs_with_special_tokens()
    with torch.no_grad():
        model.univl.mlm_head.decoder.bias[[SEP, 5, 6]] += 8  # as a trained model favors a few tokens
    exact, pruned = model(**inputs).logits, model(**inputs, best_only=True).logits
    assert torch.equal(exact.argmax(1), pruned.argmax(1))
    assert (pruned > exact + 1e-3).any()
    assert (pruned > exact - 1e-4).all()
    torch.testing.assert_close(pruned.amax(1), exact.amax(1))


def test_long_prompt_is_truncated_and_keeps_template():
    model, inputs = make_prompted_model(([40], [50, 51, 52])), make_inputs_with_special_tokens((100, 5))
    ids, mask, _ = model.build_prompts(
        TextBatch(inputs["input_ids"], inputs["attention_mask"]), 12, model.config.template_ids
    )
    assert ids[0, mask[0] == 1].tolist() == [CLS, 40, *inputs["input_ids"][0, 1:16].tolist(), 50, 51, 52]
    assert ids[1, mask[1] == 1].tolist() == [CLS, 40, *inputs["input_ids"][1, 1:4].tolist(), 50, 51, 52]
    assert model.generate(**inputs, min_new_tokens=12).shape == (2, 12)  # The last [MASK] takes the last position.
    assert model(**inputs).logits.isfinite().all()
    with pytest.raises(ValueError, match="room for 27"):
        model.generate(**inputs, max_new_tokens=28)


def test_generate_raises_if_generation_is_untrained(model):
    model.config.trained_parts = ["contrastive", "matching", "masked_words"]
    with pytest.raises(UntrainedPartError, match="generation"):
        model.generate(pixel_values=torch.randn(1, 3, 32, 32))


def test_answer_search_has_no_length_penalty():
    model, inputs = make_prompted_model(), make_inputs_with_special_tokens()
    output = model.generate(**inputs, min_new_tokens=2, output_scores=True, return_dict_in_generate=True)
    answers = pad_token_ids([row[: [*row, SEP].index(SEP) + 1] for row in output.sequences.tolist()])
    for row, score in enumerate(output.sequences_scores):
        loss = model(**select_unpadded_row(inputs, row), labels=answers[row, None]).loss
        assert score.item() == pytest.approx(-loss.item() * (answers[row] != IGNORE_INDEX).sum().item(), abs=1e-4)
