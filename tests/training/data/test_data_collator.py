"""`MapvlDataCollator` with Transformers' own `Trainer`."""

import datasets
import pytest
import torch
from transformers import Trainer, TrainingArguments

from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.training.data.data_collator import MapvlDataCollator
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.utils.errors import UsageError
from tests.training.task_setups import TASK_VARIANTS, build_task_setup


def build_dataset(setup, count=8):
    """Returns the first examples with the usual column names. Images are decoded, and videos are not."""
    examples, schema = setup.examples[:count], setup.task.schema
    names = {ExampleSchema.VIDEO: ["video"], ExampleSchema.STATEMENT: ["left", "right"]}.get(schema, ["image"])
    columns = {
        name: [{"bytes": example.media_files[index].read_bytes(), "path": None} for example in examples]
        for index, name in enumerate(names)
    }
    if schema is not ExampleSchema.LABEL:
        columns["text"] = [example.text for example in examples]
    if examples[0].answers:
        columns["label"] = [example.answers[0] for example in examples]
    dataset = datasets.Dataset.from_dict(columns)
    for name in set(names) - {"video"}:
        dataset = dataset.cast_column(name, datasets.Image())
    return dataset


def build_trainer(setup, dataset, output_dir, **values):
    defaults = {"remove_unused_columns": False, "max_steps": 4, "learning_rate": 2e-4, "save_strategy": "no"}
    args = TrainingArguments(output_dir, use_cpu=True, disable_tqdm=True, **defaults | values)
    collator = MapvlDataCollator(setup.batch_encoder.processor, setup.model)
    return Trainer(setup.model, args, collator, dataset, dataset)


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_trainer_lowers_eval_loss_and_records_the_trained_components(variant, tmp_path):
    setup = build_task_setup(variant, trained_parts=None)
    trainer = build_trainer(setup, build_dataset(setup), tmp_path)

    def compute_eval_loss():
        torch.manual_seed(0)
        return trainer.evaluate()["eval_loss"]

    initial_loss = compute_eval_loss()
    setup.model.config.trained_parts = []
    trainer.train()
    assert compute_eval_loss() < initial_loss
    assert set(setup.model.config.trained_parts) == set(setup.model.get_trainable_components())


def test_trainer_takes_an_iterable_dataset(tmp_path):
    setup = build_task_setup("univl-pretraining")
    trainer = build_trainer(setup, build_dataset(setup).to_iterable_dataset(), tmp_path, max_steps=1)
    assert trainer.train().training_loss > 0


def test_base_model_trains_on_the_contrastive_loss(tmp_path):
    setup = build_task_setup("map-retrieval")
    setup.model = setup.model.base_model
    assert build_trainer(setup, build_dataset(setup), tmp_path).evaluate()["eval_loss"] > 0


@pytest.mark.parametrize("variant", ["map-pretraining", "map-vqa"])
def test_columns_removed_by_trainer_raise_an_error_that_names_the_option(variant, tmp_path):
    setup = build_task_setup(variant)
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        build_trainer(setup, build_dataset(setup), tmp_path, remove_unused_columns=True).train()


def test_univl_batches_have_new_masks_causal_rows_and_masked_end_tokens():
    setup = build_task_setup("univl-pretraining")
    collator = MapvlDataCollator(setup.batch_encoder.processor, setup.model, always_use_mask_token=True)
    rows, config = list(build_dataset(setup, 100)), setup.model.config
    batch, is_masked = (batch := collator(rows)), batch["labels"] != IGNORE_INDEX
    assert torch.equal(batch["masked_input_ids"], batch["input_ids"].masked_fill(is_masked, config.mask_token_id))
    assert is_masked.sum() / (batch["attention_mask"].sum() - 100) == pytest.approx(0.15, abs=0.03)
    assert config.eos_token_id in batch["labels"]
    assert batch["is_causal"].float().mean() == pytest.approx(0.5, abs=0.15)
    assert not torch.equal(batch["labels"], collator(rows)["labels"])


def test_custom_columns_label_indices_and_text_lists():
    setup = build_task_setup("map-entailment")
    processor, image = setup.batch_encoder.processor, setup.examples[0].media_file.open()
    collator = MapvlDataCollator(processor, setup.model, image_column="a", text_column="b", label_column="c")
    batch = collator([{"a": image, "b": ["red", "blue"], "c": label} for label in [2, "neutral"] * 10])
    assert batch["labels"].tolist() == [2, 1] * 10
    assert set(processor.batch_decode(batch["input_ids"], skip_special_tokens=True)) == {"red", "blue"}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"label": "maybe"}, "'maybe' is not in config.label2id"),
        ({"label": -1}, "neither a label's name nor an index below 3"),
        ({"text": None}, "neither a text nor a list of texts"),
        ({"image": []}, r"takes 1 image\(s\) in a row, but image has 0"),
    ],
)
def test_invalid_cell_raises_usage_error(cells, message):
    setup = build_task_setup("map-entailment")
    with pytest.raises(UsageError, match=message):
        MapvlDataCollator(setup.batch_encoder.processor, setup.model)([build_dataset(setup, 1)[0] | cells])
