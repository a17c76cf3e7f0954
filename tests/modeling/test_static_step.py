"""The training `forward` has no data-dependent shape and reads no tensor's value."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from mapvl import modeling
from tests.helpers import make_frame_tower_values, make_inputs_with_special_tokens
from tests.modeling.test_contract import PROMPT, make_model_and_processor

CLASS_LABELS = {"labels": torch.tensor([0, 1, 1, 0])}
SEEDS = {"example_seeds": torch.tensor([5, 2**55, 7, 8])}
PAIRS = {"pairs": torch.tensor([[0, 0], [1, 2], [3, 3]]), "positive_pair_mask": torch.eye(4, dtype=torch.bool)}
BOUNDS = {"max_masked_texts": 3, "max_targets": 9}
CAUSAL = {"is_causal": torch.tensor([True, False, False, False])}
# For each case: the class, config fields, the kind of token labels, and further inputs.
CASES = {
    "map": (modeling.MapModel, {}, None, {"return_loss": True}),
    "map-pretraining": (modeling.MapForPreTraining, {"ambiguity_weight": 1}, "masked", PAIRS | BOUNDS | SEEDS),
    "map-pretraining-defaults": (modeling.MapForPreTraining, {}, "masked", SEEDS),
    "map-retrieval": (modeling.MapForRetrieval, {"num_negatives": 2, "negative_hardness": 0.5}, None, SEEDS),
    "map-vqa": (modeling.MapForQuestionAnswering, {}, None, {"labels": torch.rand(4, 2)} | SEEDS),
    "map-entailment": (modeling.MapForSequenceClassification, {}, None, CLASS_LABELS | SEEDS),
    "univl-pretraining": (modeling.UniVLForPreTraining, {}, "masked", PAIRS | BOUNDS | CAUSAL),
    "univl-pseudo-masks": (modeling.UniVLForPreTraining, {"pseudo_masks": True}, "masked", PAIRS | CAUSAL),
    "univl-retrieval": (modeling.UniVLForRetrieval, {}, None, SEEDS),
    "univl-caption": (modeling.UniVLForConditionalGeneration, {}, "all", {"max_targets": 18}),
    "univl-prompt": (modeling.UniVLForQuestionAnswering, PROMPT, None, CLASS_LABELS),
    "univl-linear-head": (modeling.UniVLForSequenceClassification, {}, None, CLASS_LABELS),
    "swinpde": (modeling.SwinPDEForConditionalGeneration, {}, "masked", {"max_targets": 9} | SEEDS),
    "swinpde-pseudo-masks": (modeling.SwinPDEForConditionalGeneration, {}, "all", SEEDS),
    "swinpde-frame-tower": (modeling.SwinPDEForConditionalGeneration, make_frame_tower_values(), "all", SEEDS),
}


def make_training_case(name, lengths=(7, 3, 5, 4)):
    """Returns a model in training mode but without dropout, and a batch."""
    model_class, values, label_kind, extra_inputs = CASES[name]
    inputs = make_inputs_with_special_tokens(lengths)
    if name.startswith("swinpde"):
        del inputs["pixel_values"]
        inputs["pixel_values_videos"], values = torch.randn(4, 6, 3, 24, 24), values | {"drop_path_rate": 0}
    model = make_model_and_processor(model_class, dropout=0, **values)[0].train()
    if name.startswith("map"):
        model.base_model.text_tower.eval()
    if label_kind == "all":
        inputs["labels"] = inputs["input_ids"]
    elif label_kind == "masked":
        is_masked = (torch.arange(7) % 2 == 1) & inputs["attention_mask"].bool() & (torch.arange(4) != 1)[:, None]
        inputs["labels"] = inputs["input_ids"].masked_fill(~is_masked, -100)
        inputs["masked_input_ids"] = inputs["input_ids"].masked_fill(is_masked, 3)
    return model, inputs | extra_inputs


def compute_loss_and_gradients(forward, model, inputs):
    torch.manual_seed(0)
    loss = forward(**inputs).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", CASES)
def test_training_forward_is_one_graph_and_matches_eager_mode(name):
    torch.compiler.reset()
    (model, inputs), counter = make_training_case(name), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for batch in (inputs, make_training_case(name, lengths=(4, 7, 2, 6))[1]):
        expected = compute_loss_and_gradients(model, model, batch)
        torch.testing.assert_close(compute_loss_and_gradients(compiled, model, batch), expected, atol=2e-4, rtol=1e-3)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", CASES)
def test_training_step_runs_on_meta_device(name):
    model, inputs = make_training_case(name)
    inputs = {key: value.to("meta") if isinstance(value, torch.Tensor) else value for key, value in inputs.items()}
    model.to("meta")(**inputs).loss.backward()
    assert any(parameter.grad is not None for parameter in model.base_model.image_tower.parameters())


def test_map_pretraining_with_bounds_reads_no_value_even_on_cpu():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            tags.update(operation.tags if operation is not torch.ops.aten.index.Tensor else ())
            return operation(*args, **kwargs or {})

    (model, inputs), tags = make_training_case("map-pretraining"), set()
    with Recorder():
        model(**inputs).loss.backward()
    assert torch.Tag.pointwise in tags
    assert not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
