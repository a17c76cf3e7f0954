"""The held-out splits, and the exclusion of evaluation images from training."""

import hashlib
import json
import threading
from functools import partial

import pytest
from PIL import Image

from mapvl.training.data.examples import Example, ExampleSchema, MediaFile, get_unique_media
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.splits import MAX_HOLDOUT_IMAGES, HoldoutRatios, build_splits
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.fault_tolerance import UnreadableImageTracker
from mapvl.training.utils.errors import UsageError
from tests.helpers import make_numbered_example, write_noise_image


def get_identities(examples):
    return {media_file.identity for row in examples for media_file in row.media_files}


def split_datasets(datasets, holdout_ratio=0.0, train_split="train"):
    return build_splits(datasets, train_split, HoldoutRatios(holdout_ratio, holdout_ratio), UnreadableImageTracker(0))


def test_holdout_assigns_all_rows_of_an_image_regardless_of_order():
    examples = [make_numbered_example(number, text) for number in range(4000) for text in "ab"]
    first, second = (split_datasets({"d": {"train": rows}}, 0.025) for rows in (examples, examples[:4000][::-1]))
    image_sets = [get_identities(rows) for rows in (first.train, first.selection, first.calibration)]
    assert sum(map(len, image_sets)) == len(set().union(*image_sets)) == 4000
    assert all(70 < len(image_set) < 130 for image_set in image_sets[1:])
    assert get_identities(second.calibration) == image_sets[2] & get_identities(examples[:4000])


def test_capped_holdout_is_subset_of_uncapped_holdout():
    examples = [make_numbered_example(number) for number in range(20_000)]
    capped, uncapped = (split_datasets({"d": {"train": rows}}, 0.1) for rows in (examples, examples[:5000]))
    assert len(capped.selection) == pytest.approx(MAX_HOLDOUT_IMAGES, rel=0.1)
    assert get_identities(capped.selection) & get_identities(examples[:5000]) < get_identities(uncapped.selection)


def test_flickr8k_and_snli_ve_hold_out_same_images(shared):
    captions, statements = (
        split_datasets({name: read_dataset(str(shared / "data" / name), schema)}, 0.025)
        for name, schema in (("flickr8k", ExampleSchema.CAPTION), ("snli-ve", ExampleSchema.HYPOTHESIS))
    )
    assert get_identities(statements.calibration) & get_identities(captions.calibration)
    assert not get_identities(statements.calibration + statements.selection) & get_identities(captions.train)


@pytest.mark.parametrize("has_image_data", [True, False])
def test_coco_validation_images_are_excluded_from_visual_genome(shared, tmp_path, has_image_data):
    regions = shared / "formats/visual-genome/region_descriptions.json"
    (tmp_path / regions.name).write_bytes(regions.read_bytes())
    numbers = [image["id"] for image in json.loads(regions.read_text())]
    for number in numbers:
        write_noise_image(tmp_path / "VG_100K" / f"{number}.jpg", number)
    if has_image_data:
        (tmp_path / "image_data.json").write_text(json.dumps([{"image_id": 2, "coco_id": 11813, "flickr_id": None}]))
    else:
        Image.open(shared / "formats/coco/val2017/000000011813.jpg").resize((333, 500)).save(tmp_path / "VG_100K/2.jpg")
    datasets = {
        str(path): read_dataset(str(path), ExampleSchema.CAPTION) for path in (tmp_path, shared / "formats/coco")
    }
    training_images = {media_file.read_bytes() for media_file in get_unique_media(split_datasets(datasets).train)}
    assert training_images == {(tmp_path / f"VG_100K/{number}.jpg").read_bytes() for number in numbers if number != 2}


def test_test_image_of_another_dataset_is_excluded_from_training():
    datasets = {
        "one": {"train": [make_numbered_example(1), make_numbered_example(2)]},
        "two": {"test": [make_numbered_example(2, "other")]},
    }
    assert split_datasets(datasets).train == [make_numbered_example(1)]


def test_evaluation_scenes_do_not_occur_in_training_split():
    splits = scenes.generate_splits(ExampleSchema.CAPTION)
    assert len(get_unique_media(splits["validation"])) >= 200
    assert not {row.text for row in splits["train"]} & {row.text for row in splits["validation"] + splits["test"]}


@pytest.mark.parametrize("train_split", ["train+validation", "train + val", "train+dev+train"])
def test_training_on_two_splits_skips_validation_and_excludes_test_images(train_split):
    rows = [make_numbered_example(number) for number in range(6)]
    datasets = {"one": {"train": rows[:3], "validation": rows[3:]}, "two": {"test": [rows[0], rows[5]]}}
    splits = split_datasets(datasets, train_split=train_split)
    assert (splits.train, splits.validation) == (rows[1:5], [])


@pytest.mark.parametrize(("train_split", "name"), [("train+validaton", "validaton"), ("train+", "''")])
def test_unknown_training_split_raises(train_split, name):
    with pytest.raises(UsageError, match=f"no {name} split to train on: one has train, validation"):
        split_datasets(
            {"one": {"train": [make_numbered_example(1)], "validation": [make_numbered_example(2)]}},
            train_split=train_split,
        )


def test_files_are_hashed_once_outside_main_thread():
    threads = []

    def read_content(number):
        threads.append(threading.current_thread())
        return str(number).encode()

    examples = [Example((MediaFile("image", partial(read_content, number)),), "x") for number in range(600)]
    splits = split_datasets({"d": {"train": examples[:300], "test": examples[300:]}})
    assert len(threads) == 600
    assert threading.main_thread() not in threads
    assert splits.train[7].media_file.digest == hashlib.sha256(b"7").hexdigest()[:32]
