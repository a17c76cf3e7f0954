import pickle
from dataclasses import replace

import pytest
import torch

from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.training.data.sampler import SeededExample
from mapvl.training.tasks.classification import NegativeImageCollator
from tests.helpers import make_numbered_example
from tests.training.task_setups import TASK_VARIANTS, build_task_setup


def test_masks_augmentation_and_seeds_do_not_depend_on_the_batch():
    setup = build_task_setup("univl-pretraining").with_arguments(mlm_probability=0.5)
    setup.batch_encoder = replace(setup.batch_encoder, augment=True)
    collate, seeded_examples = setup.build_collator(), setup.get_seeded_examples(range(16), seed=7)
    row = min(range(16), key=lambda row: len(setup.examples[row].text.split()))
    batch, alone = collate(seeded_examples), collate(seeded_examples[row : row + 1])
    length = alone["labels"].shape[1]
    assert (alone["labels"] != IGNORE_INDEX).any()
    for name in ("masked_input_ids", "labels"):
        assert torch.equal(batch[name][row, :length], alone[name][0])
    for name in ("pixel_values", "example_seeds", "is_causal"):
        assert torch.equal(batch[name][row], alone[name][0])
    assert not torch.equal(alone["pixel_values"], collate([SeededExample(setup.examples[row], 99, 7)])["pixel_values"])


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_pickled_collator_gives_the_same_batch(variant):
    setup = build_task_setup(variant).with_arguments(wrong_image_share=0.5)
    collate, seeded_examples = setup.build_collator(), setup.get_seeded_examples(range(4))
    torch.testing.assert_close(pickle.loads(pickle.dumps(collate))(seeded_examples), collate(seeded_examples))


@pytest.mark.parametrize("variant", ["map-vqa", "swinpde-caption"])
def test_pixels_are_uint8_until_they_are_moved_to_the_device(variant):
    setup = build_task_setup(variant)
    processor, media_file = setup.batch_encoder.processor, setup.examples[0].media_file
    inputs = setup.batch_encoder.get_image_inputs([media_file])
    assert [pixels.dtype for pixels in inputs.values()] == [torch.uint8]
    moved = setup.batch_encoder.move_to_device({"nested": inputs}, torch.device("cpu"))
    torch.testing.assert_close(moved["nested"], dict(processor(media_file.read_bytes(), return_tensors="pt")))


@pytest.mark.parametrize("causal_share", [0.0, 0.3, 1.0])
def test_univl_uses_the_causal_share_and_masks_the_end_token(causal_share):
    setup = build_task_setup("univl-pretraining", causal_share=causal_share)
    batch = setup.build_collator()(setup.get_seeded_examples(range(len(setup.examples))))
    end_count = (batch["labels"] == setup.model.config.eos_token_id).sum()
    assert batch["is_causal"].float().mean() == pytest.approx(causal_share, abs=0.06)
    assert end_count / len(setup.examples) == pytest.approx(0.15, abs=0.05)
    assert (batch["labels"][:, 0] == IGNORE_INDEX).all()
    assert ("generation" in setup.model.get_trainable_components()) == (causal_share > 0)


@pytest.mark.parametrize("variant", ["map-pretraining", "univl-pretraining", "swinpde-caption"])
def test_always_use_mask_token_reaches_each_task_that_masks(variant):
    setup = build_task_setup(variant).with_arguments(always_use_mask_token=True, mlm_probability=0.5)
    batch = setup.build_collator()(setup.get_seeded_examples(range(24)))
    replacements = batch["masked_input_ids"][batch["labels"] != IGNORE_INDEX]
    assert set(replacements.tolist()) == {setup.batch_encoder.processor.tokenizer.mask_token_id}


def test_mlm_every_masks_examples_by_position():
    setup = build_task_setup("map-pretraining").with_arguments(mlm_every=3, mlm_probability=1.0)
    batch = setup.build_collator()(setup.get_seeded_examples(range(2, 10)))
    assert (batch["labels"] != IGNORE_INDEX).any(1).tolist() == [position % 3 == 0 for position in range(2, 10)]
    assert batch["max_masked_texts"] == 3
    assert batch["max_targets"] == int((batch["labels"] != IGNORE_INDEX).sum())


def test_statement_with_a_replaced_image_is_labeled_contradiction():
    examples = [replace(make_numbered_example(number), answers=("entailment",)) for number in range(400)]
    seeded_examples = [SeededExample(example, position, seed=0) for position, example in enumerate(examples)]
    results = [item.example for item in NegativeImageCollator(list, examples, 0.25)(seeded_examples)]
    is_replaced = [new.media_file != old.media_file for new, old in zip(results, examples, strict=True)]
    assert is_replaced == [example.answers == ("contradiction",) for example in results]
    assert sum(is_replaced) == pytest.approx(100, abs=25)
