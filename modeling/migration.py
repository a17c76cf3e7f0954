"""The checkpoint format, and the table that maps format 1 to it on load. Format 2 differs in names alone."""

import importlib
from typing import Any

FORMAT_VERSION = 2

# Regular expressions, applied in order. None of them matches a format 2 name or a name inside a Transformers tower.
WEIGHT_RENAMES = {
    r"\.within\.": ".self_attention.",
    r"\.across\.": ".cross_attention.",
    r"\.branch\.up\.": ".sublayer.fc1.",
    r"\.branch\.down\.": ".sublayer.fc2.",
    r"\.branch\.": ".sublayer.",
    r"\.feed_forward\.up\.": ".feed_forward.fc1.",
    r"\.feed_forward\.down\.": ".feed_forward.fc2.",
    r"\.mlp\.up\.": ".mlp.fc1.",
    r"\.mlp\.down\.": ".mlp.fc2.",
    r"embeddings\.words\.": "embeddings.word_embeddings.",
    r"embeddings\.positions\.": "embeddings.position_embeddings.",
    r"_pde\.stem\.": "_pde.input_projection.",
    r"_path\.mixer\.": "_path.attention.",
    r"_path\.merge\.": "_path.output_projection.",
    r"\.attn\.offsets\.": ".attn.relative_position_bias_table.",
    r"image_tower\.patches\.": "image_tower.patch_embed.",
    r"image_tower\.merges\.": "image_tower.downsample.",
    r"match_head\.": "itm_head.",
    r"second_image\.": "second_image_type_embedding.",
}
CONFIG_RENAMES = {"label_ids": "label_token_ids", "albef_text": "use_albef_preprocessing"}
CALIBRATION_RENAMES = {
    "writing": "generation",
    "weights": "coefficients",
    "size": "num_candidates",
    "crowd": "mean_top_k_logit",
    "mass": "log_mean_exp_logit",
    "lead": "rerank_log_odds",
    "spread": "mean_log_std",
    "mean_step": "mean_token_log_prob",
    "worst_step": "min_token_log_prob",
}
PIPELINE_RENAMES = {
    "pipelines.MatchingPipeline": "pipelines.ImageTextMatchingPipeline",
    "pipelines.LabellingPipeline": "pipelines.ClassificationPipeline",
    "pipelines.AnsweringPipeline": "pipelines.VisualQuestionAnsweringPipeline",
}
# Format 1 clamped every temperature to 0.001 to 0.5, which is the range of an initial temperature within these bounds.
FORMAT_1_INITIAL_TEMPERATURE_RANGE = (0.002, 0.25)


def migrate_config_values(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a stored config in the current format."""
    if values.get("format_version") != 1:
        return values
    values = {CONFIG_RENAMES.get(name, name): value for name, value in values.items()}
    if "initial_temperature" in values:
        minimum, maximum = FORMAT_1_INITIAL_TEMPERATURE_RANGE
        values["initial_temperature"] = min(max(values["initial_temperature"], minimum), maximum)
    if values.get("custom_pipelines") and __package__ == "mapvl.modeling":
        values["custom_pipelines"] = migrate_custom_pipelines(values["custom_pipelines"])
    return values | {"format_version": FORMAT_VERSION, "calibration": migrate_calibration(values.get("calibration"))}


def migrate_custom_pipelines(pipelines: dict[str, Any]) -> dict[str, Any]:
    """Points `custom_pipelines` at the installed pipelines, as `DIRECTORY--module.Class`.

    The Auto classes prefer an installed model to a checkpoint's code, and format 1 pipelines cannot run that model.
    The import registers the installed processors too. `save_pretrained` replaces these entries.
    """
    directory = importlib.import_module("mapvl.processing").__path__[0]
    return {
        name: entry | {"impl": f"{directory}--{PIPELINE_RENAMES.get(entry['impl'], entry['impl'])}"}
        for name, entry in pipelines.items()
    }


def migrate_calibration(value: Any) -> Any:
    """Renames the keys of a format 1 calibration at every depth."""
    if isinstance(value, dict):
        return {CALIBRATION_RENAMES.get(name, name): migrate_calibration(item) for name, item in value.items()}
    return [migrate_calibration(item) for item in value] if isinstance(value, list) else value
