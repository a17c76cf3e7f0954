"""The recipes `univl-siglip` and `swinpde-siglip`, on a tiny SigLIP and a tiny BERT."""

import json

import pytest
import torch
import transformers
from PIL import Image

from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from mapvl.training.initialization.tokenizers import build_tokenizer
from tests.helpers import SIZES, perturb_weights, run_cli, run_without_mapvl, write_noise_image
from tests.training.initialization.test_dual_encoder import build_siglip


@pytest.fixture(scope="module")
def tower_directory(tmp_path_factory):
    torch.manual_seed(0)
    root, tokenizer = tmp_path_factory.mktemp("towers"), build_tokenizer(scenes.list_texts(), for_prompts=True)
    siglip, _, image_processor = build_siglip(root)
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **SIZES))
    for name, components in {"siglip": (perturb_weights(siglip), image_processor), "bert": (bert, tokenizer)}.items():
        for component in components:
            component.save_pretrained(root / name)
    return root


@pytest.fixture(scope="module")
def train_captioner(tower_directory, caption_dataset, video_dataset, tmp_path_factory):
    def train(model_type, *options):
        directory = tmp_path_factory.mktemp(model_type) / "checkpoint"
        run_cli(
            *("finetune", "--recipe", f"{model_type}-siglip", "--task", "caption", "--output_dir", directory),
            *("--dataset", video_dataset if model_type == "swinpde" else caption_dataset, "--max_train_examples", 8),
            *("--image_tower", tower_directory / "siglip", "--text_tower", tower_directory / "bert"),
            *("--image_size", 32, "--max_text_length", 8, "--max_steps", 2, "--global_batch_size", 4),
            *("--bf16_features", "false", *options),
        )
        return directory

    return train


@pytest.fixture(scope="module")
def checkpoints(train_captioner):
    return {model_type: train_captioner(model_type) for model_type in ("univl", "swinpde")}


@pytest.mark.parametrize("model_type", ["univl", "swinpde"])
def test_tower_gives_siglips_embedding_of_siglips_pixels(checkpoints, tower_directory, model_type, tmp_path):
    image, source = Image.open(write_noise_image(tmp_path / "a.png", 0)).resize((50, 41)), tower_directory / "siglip"
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(source)(image, return_tensors="pt")
    expected = transformers.SiglipModel.from_pretrained(source).get_image_features(**pixels).pooler_output
    model, processor = load_checkpoint(str(checkpoints[model_type]), base_only=True)
    encode, media = (model.encode_video, [image, image]) if model_type == "swinpde" else (model.encode_image, image)
    torch.testing.assert_close(encode(**processor(media, return_tensors="pt"))[:, 0], expected, atol=1e-5, rtol=1e-4)


def test_cached_frame_states_train_the_same_weights(checkpoints, train_captioner):
    cached, uncached = (
        load_checkpoint(str(directory))[0].state_dict()
        for directory in (checkpoints["swinpde"], train_captioner("swinpde", "--cache_features", "false"))
    )
    torch.testing.assert_close(cached, uncached, atol=1e-5, rtol=0)


def test_pipelines_without_mapvl_give_the_installed_codes_captions(checkpoints, video_dataset, tmp_path):
    files = {"univl": write_noise_image(tmp_path / "a.png", 0), "swinpde": video_dataset / "validation/0.gif"}
    jobs = [(str(checkpoints[model_type]), str(path)) for model_type, path in files.items()]
    code = f"""
import json, transformers
print(json.dumps([transformers.pipeline(model=name, trust_remote_code=True)(path) for name, path in {jobs!r}]))
"""
    expected = [build_pipeline(*load_checkpoint(name))(path) for name, path in jobs]
    assert json.loads(run_without_mapvl(code, tmp_path).stdout) == expected
