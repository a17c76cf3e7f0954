"""Saves a checkpoint with its card, and with the example files on which the card shows the model's outputs."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import av

from mapvl.hub_cards import TrainingSummary, WidgetExample, build_model_card
from mapvl.modeling import MapvlPreTrainedModel, SwinPDEConfig
from mapvl.modeling.pretrained import PIPELINES
from mapvl.processing import MapProcessor, read_video
from mapvl.training.data.batch_encoder import evaluation_mode
from mapvl.training.data.examples import CAPTION_SCHEMAS, Example, MediaFile
from mapvl.training.data.synthetic import moving_scenes, scenes
from mapvl.training.engine.checkpoints import build_pipeline, save_checkpoint
from mapvl.training.tasks import find_task

MAX_IMAGE_SIDE = 512
NUM_CANDIDATE_TEXTS = 3


def save_with_card(
    directory: Path,
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    summary: TrainingSummary,
    rows: Sequence[Example] = (),
    count: int = 1,
    extra_files: Mapping[str, bytes] | None = None,
) -> None:
    """Saves a checkpoint whose card shows `count` of the `rows`. Without rows it shows a generated scene.

    The card of a task that has no pipeline shows no example.
    """
    examples, files = build_card_examples(model, processor, rows, count) if model.config.task in PIPELINES else ([], {})
    card = build_model_card(model.config, summary, examples).encode()
    save_checkpoint(directory, model, processor, {**files, **(extra_files or {}), "README.md": card})


def build_card_examples(
    model: MapvlPreTrainedModel, processor: MapProcessor, rows: Sequence[Example], count: int
) -> tuple[list[WidgetExample], dict[str, bytes]]:
    """Runs the model's pipeline on `count` rows with distinct media. Returns the examples, and their files by name."""
    config, examples, files = model.config, [], dict[str, bytes]()
    task = find_task(config.model_type, config.task or model.task_name)
    num_frames = config.num_frames if isinstance(config, SwinPDEConfig) else None
    rows = rows or (moving_scenes.generate_splits() if num_frames else scenes.generate_splits(task.schema))["test"]
    rows = list({row.media_files: row for row in rows}.values())
    ranks_texts = task.pair_sampler_class is not None
    has_outputs = not ranks_texts or model.is_trained("contrastive") or model.is_trained("matching")
    for index, row in enumerate(rows[:count]):
        contents = [encode_mp4(file, num_frames) if num_frames else encode_png(file) for file in row.media_files]
        numbers = range(len(files) + 1, len(files) + 1 + len(contents))
        names = [f"example-{number}.{'mp4' if num_frames else 'png'}" for number in numbers]
        files |= dict(zip(names, contents, strict=True))
        texts = [row.text] if row.text and task.schema not in CAPTION_SCHEMAS else []
        if ranks_texts:
            texts = list(
                dict.fromkeys(rows[(index + offset) % len(rows)].text for offset in range(NUM_CANDIDATE_TEXTS))
            )
        outputs = []
        if has_outputs:
            with evaluation_mode(model):
                outputs = build_pipeline(model, processor)(contents if len(contents) > 1 else contents[0], texts)
        examples.append(WidgetExample(names, texts, outputs))
    return examples, files


def encode_png(media_file: MediaFile) -> bytes:
    """Returns a thumbnail without metadata, which could hold a location."""
    image, file = media_file.open(), io.BytesIO()
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image.info.clear()
    image.save(file, "PNG")
    return file.getvalue()


def encode_mp4(video: MediaFile, num_frames: int) -> bytes:
    """Returns a video of the frames that the model takes as input."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate=4, options={"crf": "12"})
        for index, image in enumerate(read_video(video.get_source(), num_frames, video.name)):
            image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
            if index == 0:
                stream.codec_context.width, stream.codec_context.height = (side + side % 2 for side in image.size)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return file.getvalue()
