"""MAP's processor: images and texts to model inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.processing_utils import ImagesKwargs

from .image_processing_map import MapImageProcessor, make_unknown_setting_error, pop_image_settings
from .processor_migration import migrate_processor_values

if TYPE_CHECKING:  # Transformers saves the files that this one imports, so every processor saves the pipelines.
    from .pipelines import MediaPipeline  # noqa: F401

MAX_TEXT_CHARACTERS = 1_000_000


class MapProcessor(ProcessorMixin):
    """Converts images and texts to model inputs. A special token that occurs in a text is tokenized as plain text.

    Args:
        max_text_length: the number of tokens at which a text is truncated. A batch is padded to its longest text.
        do_lower_case: for a text tower that was trained on lower case, and whose tokenizer keeps the case.

    Example:
        >>> processor = AutoProcessor.from_pretrained("runs/quickstart", trust_remote_code=True)
        >>> inputs = processor(images=["left.jpg", "right.jpg"], text=["a dog", "a cat"], return_tensors="pt")
    """

    _auto_class = "AutoProcessor"
    image_processor: MapImageProcessor

    def __init__(
        self,
        image_processor: MapImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        max_text_length: int = 50,
        do_lower_case: bool = False,
    ) -> None:
        super().__init__(image_processor, tokenizer)
        self.max_text_length, self.do_lower_case = max_text_length, do_lower_case

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(migrate_processor_values(processor_dict), **kwargs)

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", self.image_processor.pixel_input_name]

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        return_tensors: str | None = None,
        image_size: int | None = None,
        **options: Any,
    ) -> BatchFeature:
        """Returns `pixel_values` for `images`, and `input_ids` and `attention_mask` for `text`.

        Args:
            images: one image or a list of them, each in a form that `read_image` takes.
            **options: settings of the image processor, or arguments of the tokenizer.
        """
        if images is None and text is None:
            raise ValueError("pass images, text or both")
        image_settings, text_options = split_options({"image_size": image_size} | options)
        data: dict[str, Any] = {}
        if text is not None:
            texts = [text] if isinstance(text, str) else list(text)
            if (length := max(map(len, texts), default=0)) > MAX_TEXT_CHARACTERS:
                raise ValueError(f"a text has {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")
            data |= self.tokenize([text.lower() for text in texts] if self.do_lower_case else texts, **text_options)
        if images is not None:
            data |= self.image_processor(images, **image_settings)
        return BatchFeature(data, tensor_type=return_tensors)

    def tokenize(self, texts: Sequence[str], **options: Any) -> dict[str, Any]:
        """Returns the tokenizer's output. `options` override mapvl's defaults for its arguments."""
        defaults = {
            "padding": True,
            "truncation": True,
            "max_length": self.max_text_length,
            "split_special_tokens": True,
            "return_attention_mask": True,
            "return_token_type_ids": False,
        }
        return dict(self.tokenizer(texts, **defaults | options))


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the image settings and the tokenizer's arguments, given directly or in `*_kwargs` groups."""
    flat_options = dict(options)
    for group in ("images_kwargs", "videos_kwargs", "text_kwargs"):
        flat_options |= flat_options.pop(group, None) or {}
    image_settings = pop_image_settings(flat_options)
    if unsupported_names := flat_options.keys() & ImagesKwargs.__annotations__.keys() - {"return_tensors"}:
        raise make_unknown_setting_error(min(unsupported_names))
    return image_settings, flat_options
