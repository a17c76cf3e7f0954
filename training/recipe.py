"""Recipes: one YAML file for each model size, with shared settings and a section for each task."""

import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from mapvl.modeling import CONFIGS
from mapvl.training.data.readers.text_files import read_text
from mapvl.training.tasks import get_task_names
from mapvl.training.utils.errors import UsageError, format_list

DEFAULT_RECIPE = "map-tiny"
BUILT_IN_RECIPES = {
    path.name.removesuffix(".yaml"): path for path in (resources.files(__package__) / "recipes").iterdir()
}
# A checkpoint does not record the settings whose names end like this, since they hold paths, tokens or repositories.
PRIVATE_SUFFIXES = (
    *("_dir", "_token", "_tower", "_encoder", "dataset", "checkpoint"),
    *("hub", "hub_model_id", "public", "card_examples"),
)
PUBLIC_SETTINGS = ("always_use_mask_token",)


@dataclass(frozen=True)
class Recipe:
    """`model` describes a new model. `training` applies to every task, and a task's section overrides it."""

    name: str
    sections: dict[str, dict[str, Any]]
    built_in: bool = False

    @classmethod
    def load(cls, source: str | dict[str, Any]) -> Recipe:
        """Loads a built-in recipe by name, a YAML file by path, or the sections that a checkpoint recorded."""
        if isinstance(source, dict):
            return cls("custom", source)
        if source in BUILT_IN_RECIPES:
            return cls(source, yaml.safe_load(BUILT_IN_RECIPES[source].read_text(encoding="utf-8")), built_in=True)
        path = Path(source)
        if not path.is_file():
            raise UsageError(f"recipe {source} is not a file, nor one of {format_list(sorted(BUILT_IN_RECIPES))}")
        try:
            sections = yaml.safe_load(read_text(path))
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not valid YAML: {error}") from None
        section_names = ("model", "training", *get_task_names())
        expectation = f"a recipe has {format_list(section_names)}"
        if not isinstance(sections, dict) or not sections:
            raise UsageError(f"{path} holds no sections; {expectation}")
        for name, section in sections.items():
            if name not in section_names or not isinstance(section, dict | None):
                raise UsageError(f"{path}: {name!r} is not a section of settings; {expectation}")
        return cls(path.stem, {name: section or {} for name, section in sections.items()})

    def resolve_model_type(self, *other_types: str | None) -> str | None:
        """Returns the model type on which the recipe and `other_types` agree, or `None` if none of them names one."""
        model_types = [*dict.fromkeys(filter(None, (*other_types, self.sections.get("model", {}).get("model_type"))))]
        if len(model_types) > 1 or not CONFIGS.keys() >= set(model_types):
            raise UsageError(
                f"the model and recipe {self.name} must be for one of {format_list(CONFIGS)}, not "
                f"{format_list(model_types)}"
            )
        return model_types[0] if model_types else None

    def get_task_settings(self, task: str) -> dict[str, Any]:
        """Returns the settings of the `training` section and of the task's own."""
        settings = self.sections.get("training", {}) | self.sections.get(task, {})
        return {name: parse_scalar(value) for name, value in settings.items()}

    def get_model_settings(self, task: str) -> dict[str, Any]:
        """Returns the settings that apply only to a new model: those of the `model` section that `task` keeps."""
        overridden = self.get_task_settings(task)
        settings = self.sections.get("model", {})
        return {name: parse_scalar(value) for name, value in settings.items() if name not in overridden}

    def to_stored_recipe(self) -> str | dict[str, Any]:
        """Returns the value of `config.recipe`, with which a checkpoint can be fine-tuned without `--recipe`."""
        if self.built_in:
            return self.name
        return {
            name: {
                key: value
                for key, value in section.items()
                if key in PUBLIC_SETTINGS or not key.endswith(PRIVATE_SUFFIXES)
            }
            for name, section in self.sections.items()
            if name != "model"
        }


def parse_scalar(value: Any) -> Any:
    """Converts a string to the JSON value or float that it spells. YAML reads `1e-4` as a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except json.JSONDecodeError:
        try:
            return float(value)
        except ValueError:
            return value
