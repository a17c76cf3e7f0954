"""The image processor and the text processing."""

import json
import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, CLIPImageProcessorPil, SiglipImageProcessorPil, Trainer, TrainingArguments

from mapvl.modeling import MapForPreTraining, SwinPDEForConditionalGeneration, UniVLForRetrieval
from mapvl.processing import ImageError, MapImageProcessor, MapProcessor, read_image
from mapvl.training.initialization.tokenizers import build_tokenizer
from tests.helpers import ROOT, write_noise_image

STORED = ROOT / "tests" / "stored"
STANDARD_FIELDS = {
    *("do_resize", "size", "do_center_crop", "crop_size", "resample", "do_rescale", "rescale_factor"),
    *("do_normalize", "image_mean", "image_std", "do_convert_rgb"),
}


@pytest.fixture(scope="module")
def processor():
    return MapProcessor(MapImageProcessor(32), build_tokenizer(["a dog"]), max_text_length=12)


def read_pixels(source):
    return np.asarray(read_image(source), dtype=float)


@pytest.mark.parametrize("open_source", [str, Image.open, lambda path: path.read_bytes()])
@pytest.mark.parametrize(
    ("name", "reference_name", "tolerance"),
    [
        ("exif-rotated.jpg", "upright.png", 3),
        ("cmyk.jpg", "upright.png", 3),
        ("transparent-corner.png", "upright.png", 0),
        ("grey-16bit.png", "grey.png", 0),
    ],
)
def test_unusual_encoding_gives_pixels_of_reference_image(shared, open_source, name, reference_name, tolerance):
    expected = np.asarray(Image.open(shared / "odd-inputs" / reference_name).convert("RGB"))
    assert np.abs(read_pixels(open_source(shared / "odd-inputs" / name)) - expected).mean() <= tolerance


def test_single_pixel_is_resized_to_uniform_image(shared):
    path = shared / "odd-inputs/one-pixel.png"
    values = MapImageProcessor(32, image_mean=[0] * 3, image_std=[1] * 3)(path, return_tensors="pt")["pixel_values"]
    color = torch.tensor(Image.open(path).convert("RGB").getpixel((0, 0))) / 255
    torch.testing.assert_close(values, color[None, :, None, None].expand(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("name", "cause"), [("truncated.jpg", "(?i:truncated)"), ("error-page.jpg", "not an image"), ("no.jpg", "No such")]
)
def test_unreadable_image_raises_error_with_name_and_cause(shared, processor, name, cause):
    with pytest.raises(ImageError, match=f"{name}: .*{cause}"):
        processor(images=[shared / "odd-inputs" / name])


def test_all_input_types_give_same_pixels(processor, tmp_path):
    path = write_noise_image(tmp_path / "a.png", 0, (50, 40))
    array = np.array(Image.open(path))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    sources = [
        path,
        str(path),
        Image.open(path),
        array,
        array / 255,
        array.astype(int),
        tensor,
        tensor / 255,
        tensor[None],
        {"bytes": path.read_bytes(), "path": "elsewhere.png"},
        {"bytes": None, "path": str(path)},
    ]
    values = processor(images=sources, return_tensors="pt")["pixel_values"]
    assert torch.equal(values, values[:1].expand(len(sources), -1, -1, -1))


def test_normalized_pixels_raise_image_error(processor):
    with pytest.raises(ImageError, match="unnormalized"):
        processor(images=torch.randn(3, 8, 8))


@pytest.mark.parametrize("size", [(64, 48), (40, 80)])
def test_center_crop_matches_clip_processor(tmp_path, size):
    image = Image.open(write_noise_image(tmp_path / "a.png", 0, size))
    clip = CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
    torch.testing.assert_close(
        *(candidate(image, return_tensors="pt")["pixel_values"] for candidate in (MapImageProcessor(24), clip))
    )


def test_extreme_aspect_ratio_is_cropped_before_resizing():
    assert MapImageProcessor(288)(Image.new("RGB", (1_000_000, 1)))["pixel_values"][0].shape == (3, 288, 288)


def test_long_text_is_truncated_and_empty_text_has_only_special_tokens(processor):
    tokenizer, inputs = processor.tokenizer, processor(text=["a dog " * 500, ""], return_tensors="pt")
    assert inputs["attention_mask"].sum(1).tolist() == [12, 2]
    assert inputs["input_ids"][0, -1] == tokenizer.sep_token_id


def test_special_token_in_text_is_tokenized_as_plain_text(processor):
    token_ids = processor(text="[MASK] [SEP]")["input_ids"][0][1:-1]
    assert not {processor.tokenizer.mask_token_id, processor.tokenizer.sep_token_id} & set(token_ids)


def test_dataset_columns_are_accepted_as_batches(processor, tmp_path):
    paths, texts = [str(write_noise_image(tmp_path / f"{seed}.png", seed)) for seed in range(2)], ["a dog", "a"]
    dataset = datasets.Dataset.from_dict({"image": paths, "text": texts}).cast_column("image", datasets.Image())
    inputs = processor(dataset["image"], dataset["text"], return_tensors="pt")
    torch.testing.assert_close(dict(inputs), dict(processor(paths, texts, return_tensors="pt")))


def test_uint8_batch_is_normalized_on_its_own_device():
    image_processor = MapImageProcessor(8, image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 1, 2])
    arrays = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    batch = image_processor.stack_pixels(map(image_processor.load_and_resize, arrays))
    assert (batch.dtype, batch.shape) == (torch.uint8, (2, 3, 8, 8))
    expected = ((arrays / 255 - [0.1, 0.2, 0.3]) / [0.5, 1, 2]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(image_processor.normalize_pixels(batch), expected, atol=1e-6)
    on_device = image_processor.normalize_pixels(batch.to("meta"))
    assert on_device.is_meta and on_device.is_contiguous() and on_device.dtype == torch.float32


@pytest.mark.parametrize("name", ["map", "univl", "swinpde"])
def test_format_1_processor_is_saved_with_standard_fields_and_current_names(name, tmp_path):
    loaded = AutoProcessor.from_pretrained(STORED / f"{name}-format-1")
    loaded.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    assert saved["image_processor"].keys() >= STANDARD_FIELDS
    assert not {*saved, *saved["image_processor"]} & {"crop", "crop_rounds_down", "albef_text"}
    assert AutoProcessor.from_pretrained(tmp_path).image_processor.to_dict() == loaded.image_processor.to_dict()


def load_format_1_processor(name, directory, image_fields, **fields):
    shutil.copytree(STORED / f"{name}-format-1", directory)
    stored = json.loads((path := directory / "processor_config.json").read_text())
    path.write_text(json.dumps(stored | fields | {"image_processor": stored["image_processor"] | image_fields}))
    return AutoProcessor.from_pretrained(directory)


@pytest.mark.parametrize(
    "reference",
    [
        CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        SiglipImageProcessorPil(size=[16, 16], resample=2),
    ],
    ids=["clip", "siglip"],
)
def test_format_1_processor_of_dual_encoder_gives_pixels_of_its_source(reference, tmp_path):
    fields = {name: getattr(reference, name) for name in ("image_mean", "image_std", "resample")}
    fields |= {"crop": bool(reference.do_center_crop), "crop_rounds_down": True}
    loaded = load_format_1_processor("map", tmp_path / "checkpoint", fields)
    image = Image.open(write_noise_image(tmp_path / "a.png", 0, (38, 32)))  # The crop margin is 3 pixels.
    torch.testing.assert_close(*(source(image, return_tensors="pt")["pixel_values"] for source in (loaded, reference)))


def test_format_1_albef_processor_omits_separator_token(tmp_path):
    loaded = load_format_1_processor("univl", tmp_path / "checkpoint", {}, albef_text=True)
    assert loaded(text="a, b.")["input_ids"] == [loaded.tokenizer("a b")["input_ids"][:-1]]


@pytest.mark.parametrize("model_class", [MapForPreTraining, UniVLForRetrieval, SwinPDEForConditionalGeneration])
def test_processor_in_lambda_is_collator_of_built_in_trainer(model_class, tmp_path):
    source = STORED / f"{model_class.config_class.model_type}-format-1"
    model, processor = model_class.from_pretrained(source), AutoProcessor.from_pretrained(source)
    images = [Image.open(write_noise_image(tmp_path / f"{seed}.png", seed)) for seed in range(2)]
    takes_video = "video" in model.input_modalities
    dataset = datasets.Dataset.from_dict(
        {"media": [[image] * 2 for image in images] if takes_video else images, "text": ["a b", "b"]}
    )

    def add_labels(inputs):
        if takes_video:
            inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        return inputs

    initial_embeddings = model.get_input_embeddings().weight.clone()
    arguments = TrainingArguments(
        tmp_path, max_steps=1, remove_unused_columns=False, use_cpu=True, save_strategy="no", report_to="none"
    )
    Trainer(
        model,
        arguments,
        lambda rows: add_labels(processor(*([row[key] for row in rows] for key in rows[0]), return_tensors="pt")),
        train_dataset=dataset,
    ).train()
    assert not torch.equal(model.get_input_embeddings().weight, initial_embeddings)
