"""The public collator, for Transformers' `Trainer` and for hand-written training loops."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import MapProcessor
from mapvl.training.data.batch_encoder import Batch
from mapvl.training.data.collators import get_example_seeds
from mapvl.training.data.example_arrays import hash_strings
from mapvl.training.data.examples import CAPTION_SCHEMAS, Example, ExampleSchema
from mapvl.training.data.masking import DEFAULT_MLM_PROBABILITY, MaskingOptions
from mapvl.training.data.readers.table import (
    ANSWER_COLUMNS,
    CLASS_COLUMNS,
    IMAGE_COLUMNS,
    IMAGE_PAIR_COLUMNS,
    TEXT_COLUMNS,
    VIDEO_COLUMNS,
)
from mapvl.training.data.sampler import SeededExample
from mapvl.training.tasks import find_task
from mapvl.training.utils.errors import UsageError, format_list

type Row = Mapping[str, Any]


class MapvlDataCollator:
    """Converts dataset rows to the inputs and labels of `model`'s task.

    For pre-training it masks tokens, for captioning it labels the caption's tokens, and for a task with labels it
    encodes those. Masks are drawn from PyTorch's global generator. `Trainer` needs `remove_unused_columns=False`.

    Args:
        processor: the model's processor.
        model: its class and its config determine the task. It may be a PEFT model.
        mlm_probability: with which a token is masked.
        always_use_mask_token: replaces every masked token by `[MASK]`, and none by a random token or by itself.
        image_column: the column of images or videos, or the two columns for reasoning. A cell is anything that the
            processor takes, or an undecoded cell of `datasets`.
        text_column: the column of texts. Of a cell that is a list, one text is chosen at random.
        label_column: the column of labels. A cell is a label's name, its index in `config.id2label`, or a list of
            VQA answers. By default, all three columns are found by their usual names.

    Example:
        >>> args = TrainingArguments("runs/mine", remove_unused_columns=False)
        >>> Trainer(model, args, data_collator=MapvlDataCollator(processor, model), train_dataset=dataset).train()
    """

    def __init__(
        self,
        processor: MapProcessor,
        model: MapvlPreTrainedModel,
        *,
        mlm_probability: float = DEFAULT_MLM_PROBABILITY,
        always_use_mask_token: bool = False,
        image_column: str | Sequence[str] | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        if not 0 <= mlm_probability <= 1:
            raise UsageError(f"mlm_probability must lie between 0 and 1, not {mlm_probability}")
        config = model.config
        task = find_task(config.model_type, model.task_name)
        if task.name == "pretraining":
            task.derive_config_values(config, processor)  # Raises if the tokenizer has no mask token.
        masking = MaskingOptions(mlm_probability, always_use_mask_token=always_use_mask_token)
        self.encode_targets = task.build_target_encoder(config, processor.tokenizer, masking, static_shapes=False)
        self.processor, self.schema, self.id2label = processor, task.schema, config.id2label
        self.is_base_model = model.base_model is model

        # The candidates for each role, in order of preference. A candidate is the tuple of its column names.
        media_columns = VIDEO_COLUMNS if task.schema is ExampleSchema.VIDEO else IMAGE_COLUMNS
        self.candidates = {"image_column": list_candidates(image_column, media_columns)}
        if task.schema is ExampleSchema.STATEMENT and image_column is None:
            self.candidates["image_column"] = [*IMAGE_PAIR_COLUMNS, ("images",)]
        if task.schema is not ExampleSchema.LABEL:
            self.candidates["text_column"] = list_candidates(text_column, TEXT_COLUMNS[task.schema])
        if task.schema not in CAPTION_SCHEMAS:
            self.candidates["label_column"] = list_candidates(label_column, (*ANSWER_COLUMNS, *CLASS_COLUMNS))

    def __call__(self, rows: Sequence[Row]) -> Batch:
        columns = {role: find_columns(rows[0], role, candidates) for role, candidates in self.candidates.items()}
        texts = [choose_text(row, *columns["text_column"]) if "text_column" in columns else "" for row in rows]
        media = [get_media_source(cell) for row in rows for cell in self.get_media_cells(row, columns["image_column"])]
        batch = dict(self.processor(media, texts, return_tensors="pt"))

        # Ranks start from one global seed, so each seed also depends on the row's text.
        positions, seeds = torch.randint(2**62, (len(rows),)).tolist(), hash_strings(texts).tolist()
        seeded_examples = []
        for row, text, position, seed in zip(rows, texts, positions, seeds, strict=True):
            answers = self.get_answers(row, *columns["label_column"]) if "label_column" in columns else ()
            seeded_examples.append(SeededExample(Example((), text, answers), position, seed))
        batch |= self.encode_targets(seeded_examples, batch | {"example_seeds": get_example_seeds(seeded_examples)})
        return batch | ({"return_loss": True} if self.is_base_model else {})

    def get_media_cells(self, row: Row, columns: Sequence[str]) -> list[Any]:
        cells = [row[column] for column in columns]
        if self.schema is not ExampleSchema.VIDEO and isinstance(cells[0], list | tuple):
            cells = [cell for items in cells for cell in items]
        if len(cells) != (count := 2 if self.schema is ExampleSchema.STATEMENT else 1):
            raise UsageError(f"the model takes {count} image(s) in a row, but {format_list(columns)} has {len(cells)}")
        return cells

    def get_answers(self, row: Row, column: str) -> tuple[str, ...]:
        """Returns the names of the labels in a row."""
        cell = row[column].tolist() if hasattr(row[column], "tolist") else row[column]
        answers = []
        for value in cell if isinstance(cell, list | tuple) else [cell]:
            answer = value.get("answer") if isinstance(value, dict) else value  # VQAv2 has a dict for each annotator.
            answers.append(self.id2label.get(int(answer)) if isinstance(answer, Integral) else answer)
        if not answers or not all(isinstance(answer, str) for answer in answers):
            raise UsageError(
                f"the column {column} has {cell!r}, which is neither a label's name nor an index below "
                f"{len(self.id2label)}"
            )
        return tuple(map(str, answers))


def list_candidates(requested: str | Sequence[str] | None, default_names: Sequence[str]) -> list[tuple[str, ...]]:
    if requested is None:
        return [(name,) for name in default_names]
    return [(requested,) if isinstance(requested, str) else tuple(requested)]


def find_columns(row: Row, role: str, candidates: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Returns the first of `candidates` whose columns `row` has."""
    if columns := next((names for names in candidates if all(name in row for name in names)), None):
        return columns
    raise UsageError(
        f"the rows have no column {' and '.join(candidates[0])}, only {format_list(row)}. Trainer removes such columns "
        f"unless its arguments have remove_unused_columns=False. For another column name, pass {role}"
    )


def choose_text(row: Row, column: str) -> str:
    cell = row[column]
    text = cell[int(torch.randint(len(cell), ()))] if isinstance(cell, list | tuple) and cell else cell
    if not isinstance(text, str):
        raise UsageError(f"the column {column} has {cell!r}, which is neither a text nor a list of texts")
    return text


def get_media_source(cell: Any) -> Any:
    """Returns the bytes or the path of an undecoded cell of `datasets`, and any other cell unchanged."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
