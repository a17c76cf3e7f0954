"""The default of `--dataset`, which exists only for a checkpoint or a recipe that is intended for `scenes`."""

import logging
from collections.abc import Sequence

from mapvl.training.data.sources import DatasetSource, get_dataset_name
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.checkpoints import read_config
from mapvl.training.recipe import Recipe
from mapvl.training.utils.errors import UsageError

logger = logging.getLogger("mapvl")

SCENES_RECIPES = ("map-tiny", "univl-tiny", "swinpde-tiny")


def resolve_checkpoint_datasets[Source: DatasetSource](
    sources: Sequence[Source], checkpoint: str
) -> list[Source | str]:
    """Returns `sources`, or `scenes` if there are none and `checkpoint` was trained on it."""
    if sources:
        return list(sources)
    config = read_config(checkpoint)
    trained_on_scenes = config.get("trained_on_scenes")
    if trained_on_scenes is None:  # Version 0.1.0 recorded only the recipe.
        trained_on_scenes = config.get("recipe") in SCENES_RECIPES
    if not trained_on_scenes:
        raise UsageError(f"--dataset is required, because {checkpoint} was not trained on the generated `scenes`")
    return [get_default_dataset()]


def resolve_recipe_datasets[Source: DatasetSource](
    sources: Sequence[Source], recipe: Recipe, pretraining: bool
) -> list[Source | str]:
    """Returns `sources`, or `scenes` if there are none and `recipe` is a tiny one or a custom pre-training recipe."""
    if sources:
        return list(sources)
    if not (recipe.name in SCENES_RECIPES if recipe.built_in else pretraining):
        raise UsageError(f"--dataset is required, because recipe {recipe.name} is not one for the generated `scenes`")
    return [get_default_dataset()]


def get_default_dataset() -> str:
    logger.info(f"no --dataset was given, so the generated `{scenes.NAME}` are used")
    return scenes.NAME


def format_dataset_names(sources: Sequence[DatasetSource]) -> str:
    """Returns the value of the `dataset` key in a command's result."""
    return " + ".join(map(get_dataset_name, sources))
