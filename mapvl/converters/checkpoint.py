"""Converts another project's checkpoint to mapvl's format: detects the project, and saves the result with a card."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from mapvl.converters import albef, meter, swinbert
from mapvl.hub_cards import TrainingSummary
from mapvl.modeling import MapConfig, MapForRetrieval, MapvlConfig, MapvlPreTrainedModel
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor
from mapvl.training.data.loading import is_hub_id, make_path_not_found_error
from mapvl.training.data.readers.text_files import read_json, read_text
from mapvl.training.engine.checkpoints import CONFIG_NAME, make_config, make_processor
from mapvl.training.engine.model_card_examples import save_with_card
from mapvl.training.engine.output_directory import (
    MARKER_NAME,
    check_ownership,
    list_step_directories,
    lock_output_directory,
    remove_temporary_files,
)
from mapvl.training.initialization import dual_encoder
from mapvl.training.initialization.dual_encoder import DualEncoder
from mapvl.training.initialization.state_dict import StateDict, read_state_dict
from mapvl.training.initialization.tokenizers import get_special_token_ids
from mapvl.training.recipe import Recipe
from mapvl.training.utils.errors import UsageError, format_list

WEIGHT_SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors")


@dataclass(frozen=True)
class SourceProject:
    """A project whose checkpoints can be converted, with the preprocessing of its releases."""

    citation: str
    tokenizer: str
    image_processor: MapImageProcessor


METER = SourceProject("METER (Dou et al., CVPR 2022)", "FacebookAI/roberta-base", MapImageProcessor())
ALBEF = SourceProject(
    "ALBEF (Li et al., NeurIPS 2021)", "google-bert/bert-base-uncased", MapImageProcessor(do_center_crop=False)
)
SWINBERT = SourceProject("SwinBERT (Lin et al., CVPR 2022)", "google-bert/bert-base-uncased", SwinPDEImageProcessor())


@dataclass(frozen=True)
class ConversionOptions:
    """What a weights file does not record.

    Attributes:
        answers: for METER's VQA, a file of the answers in the order of the head's outputs.
        task: which of METER's heads to keep, if it has several.
        tokenizer: by default, that of the project's releases.
        num_attention_heads: required for a hidden size other than the released 768.
        image_size: for SwinBERT, if it is not the released 224.
    """

    answers: Path | None = None
    task: str | None = None
    tokenizer: str | None = None
    num_attention_heads: int | None = None
    image_size: int | None = None


class ConvertedModel(NamedTuple):
    model: MapvlPreTrainedModel
    processor: MapProcessor
    citation: str


def convert_checkpoint(
    source: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    options: ConversionOptions | None = None,
    overwrite: bool = False,
) -> MapvlConfig:
    """Converts SigLIP, CLIP or METER to MAP, ALBEF to UniVL, or SwinBERT to SwinPDE.

    Args:
        source: a weights file, or for SigLIP and CLIP a Hub id or a directory.
        overwrite: replace a mapvl checkpoint in `output_dir`.

    Returns:
        The config of the checkpoint that was saved in `output_dir`.

    Example:
        >>> convert_checkpoint("google/siglip-base-patch16-224", "runs/siglip").trained_parts
        ['contrastive']
    """
    source, output_dir = Path(source), Path(output_dir)
    with lock_output_directory(output_dir):
        check_ownership(output_dir)
        if not overwrite and ((output_dir / CONFIG_NAME).exists() or list_step_directories(output_dir)):
            raise UsageError(
                f"{output_dir} already holds a checkpoint; pass --overwrite, or choose another --output_dir"
            )
        convert = convert_dual_encoder if is_transformers_model(source) else convert_weights_file
        model, processor, citation = convert(source, options or ConversionOptions())
        remove_temporary_files(output_dir)
        save_with_card(output_dir, model, processor, TrainingSummary(str(model.config.recipe), source=citation))
        (output_dir / MARKER_NAME).unlink(missing_ok=True)  # An earlier run must not resume over this checkpoint.
    return model.config


def is_transformers_model(source: Path) -> bool:
    return (source / CONFIG_NAME).is_file() or is_hub_id(str(source), WEIGHT_SUFFIXES)


def convert_dual_encoder(source: Path, options: ConversionOptions) -> ConvertedModel:
    """Converts a SigLIP or a CLIP to a MAP that retrieves without reranking."""
    if given := [f"--{name}" for name, value in vars(options).items() if value is not None]:
        raise UsageError(f"{format_list(given)} does not apply to SigLIP or CLIP, whose config has these settings")
    encoder = DualEncoder.load(str(source), "the source")
    recipe = Recipe.load(dual_encoder.RECIPE)
    settings = recipe.get_model_settings("pretraining") | recipe.get_task_settings("pretraining")
    values = {name: value for name, value in settings.items() if name in MapConfig.get_option_names()}
    record = {"task": "retrieval", "trained_parts": ["contrastive"], "recipe": dual_encoder.RECIPE, "rerank_top_k": 0}
    config = make_config(values | encoder.config_values | record)
    assert isinstance(config, MapConfig)
    model = MapForRetrieval(config)
    encoder.load_into(model)
    is_clip = model.config.get_text_config().model_type == "clip_text_model"
    citation = "CLIP (Radford et al., ICML 2021)" if is_clip else "SigLIP (Zhai et al., ICCV 2023)"
    return ConvertedModel(model, make_processor(model.config, encoder.image_processor, encoder.tokenizer), citation)


def convert_weights_file(source: Path, options: ConversionOptions) -> ConvertedModel:
    """Converts a file of METER's, ALBEF's or SwinBERT's weights, and checks the tokenizer against it."""
    answers = read_answers(options.answers) if options.answers else None
    weights = read_state_dict(source)
    try:
        project, model = convert_state_dict(source, weights, options, answers)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    tokenizer_name = options.tokenizer or project.tokenizer
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, trust_remote_code=False)
    if len(tokenizer) != (vocab_size := model.get_input_embeddings().num_embeddings):
        raise UsageError(
            f"{source} has vocab_size={vocab_size}, but the tokenizer {tokenizer_name} has {len(tokenizer)} tokens; "
            "pass the matching --tokenizer"
        )
    if model.can_generate():
        token_ids = get_special_token_ids(tokenizer)
        model.config.update(token_ids)
        model.generation_config.update(**token_ids)
        if model.generation_config.forced_eos_token_id is not None:
            model.generation_config.forced_eos_token_id = token_ids["eos_token_id"]
    return ConvertedModel(model, make_processor(model.config, project.image_processor, tokenizer), project.citation)


def convert_state_dict(
    source: Path, weights: StateDict, options: ConversionOptions, answers: list[str] | None
) -> tuple[SourceProject, MapvlPreTrainedModel]:
    """Detects the project from the top-level modules of `weights`, and runs its converter."""
    prefixes, num_heads = sorted({name.partition(".")[0] for name in weights}), options.num_attention_heads
    if not {"vit_model", "visual_encoder", "trans_encoder"} & set(prefixes):
        raise UsageError(f"not a METER checkpoint, nor ALBEF's or SwinBERT's; its weights are {format_list(prefixes)}")
    if options.image_size is not None and ("trans_encoder" not in prefixes or options.image_size < 1):
        raise UsageError("--image_size is for SwinBERT's checkpoints, and must be at least 1")
    if "vit_model" in prefixes:
        return METER, meter.convert_to_map(weights, options.task, answers, num_heads)
    if options.task or answers:
        raise UsageError("--task and --answers are for METER's checkpoints")
    if "visual_encoder" in prefixes:
        return ALBEF, albef.convert_to_univl(weights, num_heads)
    settings = swinbert.read_training_settings(source) | ({"img_res": options.image_size} if options.image_size else {})
    return SWINBERT, swinbert.convert_to_swinpde(weights, num_heads, settings)


def read_answers(path: Path) -> list[str]:
    """Reads one answer on each line, or JSON: a list, or an object from index to answer or from answer to index."""
    if not path.is_file():
        raise make_path_not_found_error(path)
    answers: Any
    if path.suffix.lower() != ".json":
        # One of VQAv2's common answers is the empty string, so a blank line between answers keeps its index.
        answers = [line.strip() for line in read_text(path).rstrip().split("\n")]
    elif isinstance(answers := read_json(path), dict):
        is_keyed_by_answer = all(isinstance(index, int) for index in answers.values())
        by_index = {str(index): answer for answer, index in answers.items()} if is_keyed_by_answer else answers
        answers = [by_index.get(str(index)) for index in range(len(answers))]
    if not isinstance(answers, list) or not all(isinstance(answer, str) for answer in answers):
        raise UsageError(f"{path} must hold a list of answers, or index them consecutively from 0")
    if duplicates := [answer for answer, count in Counter(answers).items() if count > 1]:
        raise UsageError(f"{path} lists an answer more than once: {format_list(map(repr, duplicates), 3)}")
    return answers
