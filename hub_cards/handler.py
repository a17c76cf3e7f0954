"""The handler of Inference Endpoints. A string in a request is base64, and never a path or a URL."""

import base64
import re
from typing import Any

from PIL import Image
from transformers import pipeline

MEDIA_KEYS = ("image", "images", "video", "videos")
TEXT_KEYS = ("text", "question", "candidate_labels")
# Each option's type and maximum value. The limits keep one request from monopolizing the endpoint.
OPTIONS = {"top_k": (int, 100), "num_captions": (int, 20), "max_new_tokens": (int, 200), "coverage": (float, 0.99)}
MAX_INPUTS, MAX_TEXTS, MAX_TEMPLATES = 64, 1000, 8


class EndpointHandler:
    """Serves the checkpoint in the directory `path` through its own pipeline."""

    def __init__(self, path: str = "") -> None:
        self.pipeline = pipeline(model=path or ".", trust_remote_code=True)

    def __call__(self, data: dict[str, Any]) -> Any:
        """Answers a request, whose `inputs` is an image or a video, a dict of one and its text, or a list of those."""
        inputs, parameters = data.get("inputs"), dict(data.get("parameters") or {})
        parameters |= parameters.pop("generate_kwargs", None) or parameters.pop("generation_parameters", None) or {}
        options = {name: validate_option(name, value) for name, value in parameters.items() if value is not None}
        return self.pipeline(
            [*map(parse_input, check_length(inputs))] if isinstance(inputs, list) else parse_input(inputs), **options
        )


def parse_input(value: Any) -> Any:
    if not isinstance(value, dict):
        return decode_media(value)
    if unknown_keys := value.keys() - {*MEDIA_KEYS, *TEXT_KEYS}:
        raise ValueError(f"unknown input {min(unknown_keys)!r}; the inputs are {', '.join((*MEDIA_KEYS, *TEXT_KEYS))}")
    return {
        name: decode_media(item) if name in MEDIA_KEYS else validate_option(name, item) for name, item in value.items()
    }


def decode_media(value: Any, is_nested: bool = False) -> Any:
    """Decodes base64. An image that was the request's body arrives already decoded by the endpoint."""
    if isinstance(value, list) and not is_nested:
        return [decode_media(item, is_nested=True) for item in check_length(value)]
    if isinstance(value, bytes | Image.Image):
        return value
    try:
        return base64.b64decode(re.sub(r"^data:[\w/.+-]*;base64,|\s", "", value), validate=True)
    except (TypeError, ValueError) as error:
        raise ValueError("send an image or a video as base64; paths and URLs are not opened") from error


def validate_option(name: str, value: Any) -> Any:
    if name == "candidate_labels" and isinstance(value, str):  # as in a URL's query
        value = [label.strip() for label in value.split(",")]
    if name in TEXT_KEYS:
        return check_length(value, MAX_TEXTS) if isinstance(value, list) else str(value)
    if name == "hypothesis_template":
        return check_length(value, MAX_TEMPLATES) if isinstance(value, list) else str(value)
    if name not in OPTIONS:
        names = (*TEXT_KEYS, "hypothesis_template", *OPTIONS)
        raise ValueError(f"unknown parameter {name!r}; the parameters are {', '.join(names)}")
    option_type, maximum = OPTIONS[name]
    if not 0 < option_type(value) <= maximum:
        raise ValueError(f"{name} must be above 0 and at most {maximum}")
    return option_type(value)


def check_length(values: list[Any], max_length: int = MAX_INPUTS) -> list[Any]:
    if len(values) > max_length:
        raise ValueError(f"a list in this request has {len(values)} items, and the limit is {max_length}")
    return values
