"""The texts that stand for classes in zero-shot classification."""

from collections.abc import Sequence

LABEL_PLACEHOLDER = "{}"
DEFAULT_HYPOTHESIS_TEMPLATE = "This is a photo of {}."  # That of Transformers' zero-shot pipeline.


def parse_hypothesis_templates(value: str | Sequence[str]) -> list[str]:
    """Returns one template or several as a list. Raises `ValueError` unless each contains `{}` once."""
    templates = list(value) if isinstance(value, list | tuple) and value else [value]
    for template in templates:
        if not isinstance(template, str) or template.count(LABEL_PLACEHOLDER) != 1:
            raise ValueError(f"hypothesis_template must contain {{}} once, as 'a photo of {{}}' does, not {template!r}")
    return list(map(str, templates))


def build_class_prompts(labels: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Returns each label in every template. The prompts of one label are consecutive."""
    return [template.replace(LABEL_PLACEHOLDER, label) for label in labels for template in templates]
