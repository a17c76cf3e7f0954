"""Texts that share an image through `image_index` also share its cross-attention keys and values."""

import pytest
import torch

from mapvl.modeling import UniVLForQuestionAnswering
from tests.helpers import make_inputs_with_special_tokens, make_tiny_univl_config, perturb_weights

IMAGE_INDEX = torch.tensor([2, 0, 2, 1, 2, 0])
PROMPT = {"method": "nlp", "template_ids": [[], [50]], "label_token_ids": [[7 + index, 2] for index in range(20)]}


def make_model_and_inputs(**config_values):
    """Returns a model, inputs with an `image_index`, and the same inputs with a copy of the image for each text."""
    config = make_tiny_univl_config(task="vqa", num_labels=20, **config_values)
    inputs = make_inputs_with_special_tokens((7, 3, 5, 4, 6, 3))
    return (
        perturb_weights(UniVLForQuestionAnswering(config)),
        inputs | {"pixel_values": inputs["pixel_values"][:3], "image_index": IMAGE_INDEX},
        inputs | {"pixel_values": inputs["pixel_values"][IMAGE_INDEX]},
    )


@pytest.mark.parametrize("config_values", [{"num_text_layers": 0}, PROMPT])
def test_shared_images_give_the_outputs_and_gradients_of_copies(config_values):
    model, *batches = make_model_and_inputs(**config_values)
    key_row_counts, results = [], []
    attention = model.univl.fusion.layers[0].cross_attention.sublayer
    attention.register_forward_pre_hook(lambda _, inputs: key_row_counts.append(len(inputs[2][0])))
    for inputs, expected_row_count in zip(batches, (3, 6), strict=True):
        key_row_counts.clear()
        output = model(**inputs, labels=torch.arange(6))
        assert set(key_row_counts) == {expected_row_count}
        gradients = torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)
        cross_attentions = model(**inputs, output_attentions=True).cross_attentions
        results.append((output.logits, gradients, cross_attentions, model(**inputs, best_only=True).logits))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_shared_images_give_the_beams_of_copies():
    model, *batches = make_model_and_inputs(**PROMPT)
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 4, "output_confidence": True}
    shared, copied = (model.generate(**inputs, **options) for inputs in batches)
    assert torch.equal(shared.sequences, copied.sequences)
    torch.testing.assert_close(shared.calibration_features, copied.calibration_features)
