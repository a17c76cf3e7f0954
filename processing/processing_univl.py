"""UniVL's processor."""

import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from .image_processing_map import MapImageProcessor
from .processing_generative import GenerativeProcessor


class UniVLProcessor(GenerativeProcessor):
    """Converts images and texts to model inputs, and generated tokens to text.

    Args:
        use_albef_preprocessing: whether to tokenize as ALBEF's training did, without punctuation and without `[SEP]`.
    """

    def __init__(
        self,
        image_processor: MapImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        max_text_length: int = 40,
        use_albef_preprocessing: bool = False,
    ) -> None:
        super().__init__(image_processor, tokenizer, max_text_length)
        self.use_albef_preprocessing = use_albef_preprocessing

    def tokenize(self, texts: Sequence[str], **options: Any) -> dict[str, Any]:
        if not self.use_albef_preprocessing:
            return super().tokenize(texts, **options)
        texts = [re.sub(r"[-/]", " ", re.sub(r"""[,.'!?"()*#:;~]""", "", text.lower())) for text in texts]
        max_length = options.get("max_length", self.max_text_length)
        encoded = super().tokenize(
            [text.replace("<person>", "person") for text in texts],
            **options | {"padding": False, "max_length": max_length + 1},
        )
        without_separator = {"input_ids": [ids[:-1] for ids in encoded["input_ids"]]}
        padding = options.get("padding", True)
        return dict(
            self.tokenizer.pad(without_separator, padding, max_length=max_length if padding == "max_length" else None)
        )
