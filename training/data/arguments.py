"""The options that select datasets and control how they are read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mapvl.training.data.readers.table import DEFAULT_ENCODING, ReadingOptions


def make_option(default: Any, help_text: str, **metadata: Any) -> Any:
    """Returns a dataclass field for `HfArgumentParser`, which passes `metadata` to `add_argument`."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help_text, **metadata})
    return field(default=default, metadata={"help": help_text, **metadata})


@dataclass
class DataArguments:
    dataset: list[str] = make_option(
        [], "A Hub id, directory, file or `scenes`. Several are concatenated.", action="extend"
    )
    image_column: list[str] = make_option(
        [], "The image or video column, if it has no default name; two for reasoning.", action="extend"
    )
    text_column: list[str] = make_option([], "The column of captions, questions or statements.", action="extend")
    answer_column: list[str] = make_option([], "The column of answers or labels.", action="extend")
    listed_answers: int | None = make_option(
        None, "Also report VQA accuracy inside and outside the N most frequent answers."
    )
    hypothesis_template: list[str] = make_option(
        [], "A prompt with {} for a class's name, for zero-shot classification. Several are averaged.", action="extend"
    )
    image_dir: str | None = make_option(None, "The image directory, if it is not at or below the table's directory.")
    encoding: str = make_option(DEFAULT_ENCODING, "The encoding of the dataset's text files, such as cp1252 or utf-16.")

    def get_reading_options(self) -> ReadingOptions:
        columns = (tuple(self.image_column), tuple(self.text_column), tuple(self.answer_column))
        return ReadingOptions(*columns, Path(self.image_dir).expanduser() if self.image_dir else None, self.encoding)
