"""Nearest-neighbor normalization: its scores, its fit, and the life cycle of its banks."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F

from mapvl import ImageIndex
from mapvl.modeling import MapForRetrieval, MapModel
from mapvl.modeling.neighbor_bank import NeighborBank
from mapvl.search.vector_store import get_index_file_name
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.evaluation.neighbor_banks import GROUP_SIZE, average_nearest_groups, build_bank
from tests.helpers import (
    make_random_inputs,
    make_tiny_map_config,
    perturb_weights,
    run_cli,
    run_without_mapvl,
    write_dataset,
    write_noise_image,
)


def make_banks(modalities=("image", "text")):
    return {name: NeighborBank(F.normalize(torch.randn(300, 48)), 40.0, 0.3) for name in modalities}


@pytest.mark.parametrize("modalities", [("image", "text"), ("text",)])
def test_logits_subtract_penalty_and_follow_euclidean_distance(modalities):
    model, inputs = perturb_weights(MapModel(make_tiny_map_config())), make_random_inputs()
    plain, banks = model(**inputs), make_banks(modalities)
    penalties = {"image": torch.zeros(4), "text": torch.zeros(4)}
    for name, bank in banks.items():
        cosines = F.normalize(plain[f"{name}_embeds"][:, :48]) @ bank.queries.T
        penalties[name] = 40 * (cosines.sort(descending=True).values[:, :3].mean(1) - 0.3).clamp_min(0)
    assert penalties["text"].any()

    model.set_neighbor_banks(banks)
    output, slope = model(**inputs), model.config.distance_scale / model.temperature.log_value.exp()
    expected = plain.logits_per_image + slope * (penalties["image"][:, None] + penalties["text"])
    torch.testing.assert_close(output.logits_per_image, expected, atol=1e-4, rtol=0)
    assert torch.equal(torch.cdist(output.image_embeds, output.text_embeds).argsort(), (-expected).argsort())
    torch.testing.assert_close(model.average_text_embeds(output.text_embeds[:, None]), output.text_embeds)
    output.logits_per_image.sum().backward()  # A penalty of 0 has no square root with a finite gradient.
    assert model.image_projection.weight.grad.isfinite().all()


def test_training_drops_banks_but_training_mode_alone_does_not():
    model, inputs = MapForRetrieval(make_tiny_map_config()), make_random_inputs()
    model.map.set_neighbor_banks(make_banks())
    loss = model.train()(**inputs).loss
    assert model.eval()(**inputs).image_embeds.shape[1] == 2 * 48 + 2
    loss.backward()
    assert model.eval()(**inputs).image_embeds.shape[1] == 2 * 48
    assert model.config.neighbor_bank_sizes is None
    assert not any("neighbor" in name for name in model.state_dict())


def test_adding_adapters_drops_banks():
    model = MapForRetrieval(make_tiny_map_config())
    model.map.set_neighbor_banks(make_banks())
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["image_projection"]))
    assert (model.config.neighbor_bank_sizes, len(model.map.neighbor_banks)) == (None, 0)


def test_each_group_is_mean_of_disjoint_nearest_vectors():
    clusters = F.normalize(torch.eye(5, 32)[:, None] + 0.02 * torch.randn(5, GROUP_SIZE, 32), dim=-1)
    means = average_nearest_groups(clusters.flatten(0, 1)[torch.randperm(5 * GROUP_SIZE)])
    torch.testing.assert_close(means[means.argmax(1).argsort()], clusters.mean(1))


def test_bank_penalizes_hub_by_weighted_cosine_and_not_outlier():
    queries = 3 * torch.eye(4)[:2].repeat_interleave(torch.tensor([GROUP_SIZE, 2 * GROUP_SIZE]), dim=0)
    ordinary, hub, outlier = 2 * torch.tensor([[0.6, 0, 0.8, 0], [0.8, 0, 0.6, 0], [0, 0, 0, 1]])
    bank = build_bank(queries, ordinary.expand(50, -1), 0.5)
    # With norms of 3 and 2, a cosine lower by 0.5 * (0.8 - 0.6) adds 2 * 3 * 2 * 0.1 to a squared distance.
    assert bank(torch.stack([ordinary, hub, outlier])).tolist() == pytest.approx([0, 1.2, 0], abs=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The directory and the result of a run."""
    root = tmp_path_factory.mktemp("normalized")
    dataset = write_dataset(root / "data", "pretraining", (("train", 1000), ("validation", 100)))
    options = ("--max_steps", 10, "--mlm_weight", 0, "--itm_weight", 0, "--ambiguity_weight", 0)
    options += ("--held_back_share", 0.15, "--neighbor_weight", 1)
    return root / "run", run_cli("pretrain", "--dataset", dataset, "--output_dir", root / "run", *options)


def test_checkpoint_reproduces_normalized_scores_without_mapvl(run, tmp_path):
    directory, result = run
    model, processor = load_checkpoint(str(directory), base_only=True)
    assert model.config.neighbor_bank_sizes.keys() == {"image", "text"}
    assert run_cli("eval", directory, "--dataset", result["dataset"])["ir_r5"] == result["validation"]["ir_r5"]

    path, texts = str(write_noise_image(tmp_path / "images" / "0.png", 0)), ["a red circle", "a blue square"]
    logits = model(**processor(path, texts, return_tensors="pt")).logits_per_image[0]
    code = f"""
import json, transformers
answers = transformers.pipeline(model={str(directory)!r}, trust_remote_code=True)({path!r}, {texts!r})
print(json.dumps({{answer["label"]: answer["score"] for answer in answers}}))
"""
    expected = dict(zip(texts, logits.softmax(0).tolist(), strict=True))
    assert json.loads(run_without_mapvl(code, tmp_path).stdout) == pytest.approx(expected, abs=1e-4)
    index = ImageIndex(tmp_path / "images", model, processor, cache_dir=tmp_path / "index")
    assert index.search(texts[0])[0]["score"] == pytest.approx(logits[0].item(), abs=1e-3)
    file_name = get_index_file_name(model, processor.image_processor)
    model.set_neighbor_banks({})
    assert get_index_file_name(model, processor.image_processor) != file_name


@torch.no_grad()
def test_bank_holds_no_embedding_of_a_training_text(run):
    model, processor = load_checkpoint(str(run[0]), base_only=True)
    texts = [example.text for example in scenes.generate_splits(ExampleSchema.CAPTION)["train"][:1000]]
    directions = F.normalize(model.get_text_features(**processor(text=texts, return_tensors="pt")).mean)
    queries = model.neighbor_banks["image"].queries
    assert len(queries) <= len(set(texts)) // GROUP_SIZE
    assert torch.cdist(directions.double(), queries.double()).min() > 1e-4  # A copy would be within 1e-6.


def test_fine_tuning_for_another_task_drops_banks(run, finetuned_map_runs, tmp_path):
    options = ("--task", "vqa", "--dataset", finetuned_map_runs["vqa"][1], "--max_steps", 1)
    run_cli("finetune", "--model", run[0], *options, "--output_dir", tmp_path)
    assert not any("neighbor" in name for name in load_checkpoint(str(tmp_path))[0].state_dict())
