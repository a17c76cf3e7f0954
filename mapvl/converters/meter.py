"""METER's weights (Dou et al., CVPR 2022) as a MAP whose PDEs are still the identity."""

import math
from typing import Any

import torch

from mapvl.modeling import MapPreTrainedModel
from mapvl.training.engine.checkpoints import make_config
from mapvl.training.initialization.bert import build_layer_renames
from mapvl.training.initialization.state_dict import (
    StateDict,
    count_layers,
    infer_num_heads,
    load_converted_state_dict,
    rename_key,
    report_missing_keys,
    split_qkv,
)
from mapvl.training.tasks import find_task
from mapvl.training.tasks.classification import build_label_config
from mapvl.training.utils.errors import UsageError, format_list

# For each task: the head that identifies METER's checkpoint, and the components that it has trained.
HEADS = {
    "pretraining": ("mlm_score", ["matching", "masked_words"]),
    "retrieval": ("rank_output", ["matching"]),
    "vqa": ("vqa_classifier", ["vqa"]),
    "reasoning": ("nlvr2_classifier", ["reasoning"]),
    "entailment": ("snli_classifier", ["entailment"]),
}
VISION_PREFIX, BLOCK_PREFIX = "map.image_tower.backbone.", r"map.image_tower.backbone.encoder.layers.\1."
# Regular expressions, applied in order to each weight name.
RENAMES = {
    r"^vit_model\.visual\.class_embedding": VISION_PREFIX + "embeddings.class_embedding",
    r"^vit_model\.visual\.positional_embedding": VISION_PREFIX + "embeddings.position_embedding.weight",
    r"^vit_model\.visual\.conv1": VISION_PREFIX + "embeddings.patch_embedding",
    r"^vit_model\.visual\.ln_pre": VISION_PREFIX + "pre_layrnorm",
    r"^vit_model\.visual\.ln_post": VISION_PREFIX + "post_layernorm",
    r"^vit_model\.visual\.transformer\.resblocks\.(\d+)\.ln_(\d)": BLOCK_PREFIX + r"layer_norm\2",
    r"^vit_model\.visual\.transformer\.resblocks\.(\d+)\.attn": BLOCK_PREFIX + "self_attn",
    r"^vit_model\.visual\.transformer\.resblocks\.(\d+)\.mlp\.c_fc": BLOCK_PREFIX + "mlp.fc1",
    r"^vit_model\.visual\.transformer\.resblocks\.(\d+)\.mlp\.c_proj": BLOCK_PREFIX + "mlp.fc2",
    r"^text_transformer": "map.text_tower.backbone",
    r"^cross_modal_(image|text)_transform": r"map.\1_projection",
    r"^cross_modal_(image|text)_pooler\.dense": r"map.\1_pooler",
    r"^cross_modal_(image|text)_layers": r"map.fusion.\1_stream",
    **build_layer_renames("_stream"),
    r"^itm_score\.fc": "map.itm_head",
    r"^mlm_score\.transform\.dense": "mlm_head.transform",
    r"^mlm_score\.transform\.LayerNorm": "mlm_head.norm",
    r"^mlm_score(\.decoder)?": "mlm_head.decoder",
}
# The weights that METER's architecture lacks, and the head that some of its checkpoints omit.
NEW_WEIGHTS = r"map\.(\w+_pde|temperature|rank_head)\."
ITM_HEAD_WEIGHTS = r"map\.itm_head\."


def convert_to_map(
    weights: StateDict, task: str | None, answers: list[str] | None, num_heads: int | None
) -> MapPreTrainedModel:
    available_tasks = [name for name, (head, _) in HEADS.items() if any(key.startswith(f"{head}.") for key in weights)]
    if "vit_model.visual.conv1.weight" not in weights or not available_tasks:
        prefixes = sorted({name.partition(".")[0] for name in weights})
        raise UsageError(f"not a METER checkpoint with a CLIP image tower; its weights are {format_list(prefixes)}")
    if task is None and len(available_tasks) == 1:
        task = available_tasks[0]
    if task not in available_tasks:
        raise UsageError(f"the checkpoint has heads for {format_list(available_tasks)}; choose one with --task")

    with report_missing_keys("METER"):
        config = make_config(infer_config_sizes(weights, num_heads) | infer_task_config(weights, task, answers))
        state_dict = rename_keys(weights, task)
    model = find_task("map", task).model_class(config)
    load_converted_state_dict(
        model, state_dict, NEW_WEIGHTS if "matching" in HEADS[task][1] else f"{NEW_WEIGHTS}|{ITM_HEAD_WEIGHTS}"
    )
    assert isinstance(model, MapPreTrainedModel)
    return model.eval()


def infer_config_sizes(weights: StateDict, num_heads: int | None) -> dict[str, Any]:
    """Returns the config values that follow from the shapes of `weights`."""
    hidden_size, _, patch_size, _ = weights["vit_model.visual.conv1.weight"].shape
    intermediate_size = len(weights["cross_modal_text_layers.0.intermediate.dense.weight"])
    shared_sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": infer_num_heads(hidden_size, num_heads),
    }
    image_size = patch_size * math.isqrt(len(weights["vit_model.visual.positional_embedding"]) - 1)

    def count_embeddings(table: str) -> int:
        return len(weights[f"text_transformer.embeddings.{table}_embeddings.weight"])

    vision = {"model_type": "clip_vision_model", "patch_size": patch_size, "image_size": image_size}
    text = {
        "model_type": "roberta",
        "vocab_size": count_embeddings("word"),
        "max_position_embeddings": count_embeddings("position"),
    }
    text |= {"type_vocab_size": count_embeddings("token_type"), "layer_norm_eps": 1e-5}
    return shared_sizes | {
        "vision_config": shared_sizes
        | vision
        | {"num_hidden_layers": count_layers(weights, "vit_model.visual.transformer.resblocks.")},
        "text_config": shared_sizes
        | text
        | {"num_hidden_layers": count_layers(weights, "text_transformer.encoder.layer.")},
        "image_size": image_size,
        "num_fusion_layers": count_layers(weights, "cross_modal_text_layers."),
        "num_pde_heads": max(count for count in range(1, 7) if hidden_size % (2 * count) == 0),
        "cross_attention_reads_layer_input": True,
        "num_samples": 0,
    }


def infer_task_config(weights: StateDict, task: str, answers: list[str] | None) -> dict[str, Any]:
    """Returns the config values of `task`'s head."""
    head, components = HEADS[task]
    values = {"task": task, "trained_parts": components, "recipe": "map-base"}
    if task == "vqa":
        num_answers = len(weights[f"{head}.3.bias"])
        if answers is None:
            raise UsageError(
                f"METER stores no answer list; pass its {num_answers} answers in order with --answers FILE"
            )
        if len(answers) != num_answers:
            raise UsageError(f"the VQA head has {num_answers} answers, but --answers lists {len(answers)}")
        return values | build_label_config(answers)
    if answers is not None:
        raise UsageError(f"--answers is for vqa, and this head is for {task}")
    if task == "retrieval":
        return values | {"max_text_length": 40}
    return values | find_task("map", task).get_fixed_config_values()


def rename_keys(weights: StateDict, task: str) -> StateDict:
    """Returns `weights` under MAP's names."""
    renames = {rf"^{HEADS[task][0]}(?=\.\d)": "classifier"} | RENAMES
    state_dict = split_qkv({rename_key(name, renames): tensor.float() for name, tensor in weights.items()}, "in_proj_")
    modalities = state_dict["token_type_embeddings.weight"]
    state_dict["map.modality_embeddings.weight"] = modalities[:2]
    if len(modalities) > 2:
        state_dict["second_image_type_embedding.bias"] = modalities[2] - modalities[1]
    if task == "retrieval":  # `rank_head` holds the ranking score minus the log-odds of a match.
        for suffix in ("weight", "bias"):
            log_odds = torch.diff(state_dict[f"map.itm_head.{suffix}"], dim=0)
            state_dict[f"map.rank_head.{suffix}"] = state_dict[f"rank_output.{suffix}"] - log_odds
    return state_dict
