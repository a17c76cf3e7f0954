"""Collects the data for each figure from a checkpoint. `mapvl.figures` draws it."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image

from mapvl import figures
from mapvl.modeling import MapModel
from mapvl.processing import read_image
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset, select_split
from mapvl.training.data.readers.text_files import read_json
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.engine.resuming import TRAINER_STATE_NAME, list_complete_checkpoints
from mapvl.training.evaluation.evaluator import evaluate_checkpoint
from mapvl.training.utils.errors import UsageError

DATASET_PAIR_COUNT, MAX_ELLIPSES = 5, 40


@figures.use_plot_style()
def plot_ellipses(
    checkpoint: str, images: Sequence[str | os.PathLike[str] | Image.Image], texts: Sequence[str], paired: bool = False
) -> Figure:
    """Draws a MAP's Gaussians of `images` and `texts`. If `paired`, image i and text i have the same color."""
    if not 1 <= (count := len(images) + len(texts)) <= MAX_ELLIPSES:
        raise UsageError(f"a figure takes 1 to {MAX_ELLIPSES} images and texts, not {count}")
    model, processor = load_checkpoint(checkpoint, base_only=True)
    if not (isinstance(model, MapModel) and model.config.has_pde):
        raise UsageError(f"{checkpoint} has no Gaussians of images and texts; ellipses are for a MAP with a PDE")
    decoded_images = [read_image(image) for image in images]
    with torch.no_grad():
        features = [model.get_image_features(**processor(images=decoded_images, return_tensors="pt"))] if images else []
        features += [model.get_text_features(**processor(text=list(texts), return_tensors="pt"))] if texts else []
    return figures.draw_ellipses([modality.gaussian for modality in features], decoded_images, texts, paired)


def plot_dataset_ellipses(checkpoint: str, dataset: str, split: str = "validation") -> Figure:
    """Draws a MAP's Gaussians of the first images of `split`, each with one of its captions."""
    examples = select_split(dataset, read_dataset(dataset, ExampleSchema.CAPTION), split, "--split")
    captions = {example.media_file: example.text for example in examples[: 100 * DATASET_PAIR_COUNT]}
    image_files = list(captions)[:DATASET_PAIR_COUNT]
    images, texts = [image_file.open() for image_file in image_files], [captions[file] for file in image_files]
    return plot_ellipses(checkpoint, images, texts, paired=True)


@figures.use_plot_style()
def plot_training_curves(output_dir: Path) -> Figure:
    """Draws the logged losses and metrics of a run. An unfinished run has its log in its newest checkpoint."""
    directories = (*list_complete_checkpoints(output_dir), output_dir)
    state_paths = [path for directory in directories if (path := directory / TRAINER_STATE_NAME).is_file()]
    history = read_json(max(state_paths, key=lambda path: path.stat().st_mtime))["log_history"] if state_paths else []
    if not any("loss" in entry for entry in history):
        raise UsageError(f"{output_dir} holds no logged losses; they are in a run's {TRAINER_STATE_NAME}")
    return figures.draw_training_curves(history)


@figures.use_plot_style()
def plot_reliability(checkpoint: str, dataset: str, split: str = "validation") -> Figure:
    """Draws accuracy against confidence for the checkpoint's predictions on `split`."""
    if (records := evaluate_checkpoint(checkpoint, dataset, split=split).records) is None:
        raise UsageError(f"{checkpoint} makes no prediction on {dataset} whose correctness is defined")
    return figures.draw_reliability_diagram(records)
