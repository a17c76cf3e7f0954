"""Times the pipelines and the commands, from files to results: `python benchmarks/interfaces.py [NAME ...]`.

Search uses SigLIP. The other models are of base size with random weights, and generate 20 tokens.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import av
import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.captioning import NEW_TOKEN_COUNT
from benchmarks.measurement import measure_seconds
from benchmarks.workload import write_images
from mapvl import ImageIndex, modeling
from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor
from mapvl.search import default_model
from mapvl.search.image_index import rank_vectors
from mapvl.search.vector_store import IndexContents
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.engine.checkpoints import build_pipeline, make_processor, save_checkpoint
from mapvl.training.utils.hardware import use_fastest_matmul, use_huge_pages

Timings = Iterator[tuple[str, Any]]
LONG_TEXT = "a brown dog runs after a red ball on the wet sand while two children watch " * 20


def measure_command_seconds(*argv: object) -> float:
    """Times a `mapvl` command in a new process, so its imports and loading count."""
    command = [sys.executable, "-m", "mapvl", *map(str, argv)]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True), rounds=1)[0]


def prepare_model(model: MapvlPreTrainedModel) -> tuple[MapvlPreTrainedModel, MapProcessor]:
    """Returns `model` in evaluation mode with a fixed generation length, and a processor for it."""
    image_processor = SwinPDEImageProcessor() if model.config.model_type == "swinpde" else MapImageProcessor()
    if model.can_generate():
        model.generation_config.update(min_new_tokens=NEW_TOKEN_COUNT, max_new_tokens=NEW_TOKEN_COUNT)
    return model.eval(), make_processor(
        model.config, image_processor, AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    )


def compare_interfaces(
    model: MapvlPreTrainedModel, processor: MapProcessor, files: list[Any], text: Any, call: Any, rounds: int = 3
) -> dict[str, float]:
    """Times the processor, `call` on its output, and the pipeline that does both."""
    pipeline, texts = build_pipeline(model, processor), [text] * len(files) if isinstance(text, str) else text
    inputs = processor(files, texts, return_tensors="pt")
    jobs = lambda: processor(files, texts, return_tensors="pt"), lambda: call(**inputs), lambda: pipeline(files, text)
    return dict(zip(("processor", "model", "pipeline"), measure_seconds(*jobs, rounds=rounds), strict=True))


def benchmark_answering(root: Path) -> Timings:
    model, processor = prepare_model(modeling.MapForQuestionAnswering(modeling.MapConfig(task="vqa", num_labels=3129)))
    files = write_images(root, 8)
    for count in (1, 8):
        yield (
            f"VQA, {count} image(s), a long question",
            compare_interfaces(model, processor, files[:count], LONG_TEXT, model),
        )
    save_checkpoint(root / "vqa", model, processor, {})
    yield "mapvl answer", measure_command_seconds("answer", files[0], LONG_TEXT, "--model", root / "vqa")


def benchmark_captioning(root: Path) -> Timings:
    model, processor = prepare_model(modeling.UniVLModel(modeling.UniVLConfig(task="caption")))
    files = write_images(root, 20)
    for count in (1, 8):
        yield f"caption, {count} image(s)", compare_interfaces(model, processor, files[:count], None, model.generate)
    save_checkpoint(root / "univl", model, processor, {})
    for count in (2, 20):
        yield (
            f"mapvl caption, {count} images",
            measure_command_seconds("caption", *files[:count], "--model", root / "univl"),
        )


def benchmark_video(root: Path) -> Timings:
    with av.open(path := root / "long.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=640, height=360)
        image = np.random.default_rng(0).integers(256, size=(18, 64, 3), dtype=np.uint8).repeat(20, 0).repeat(20, 1)
        frames = [
            av.VideoFrame.from_ndarray(image[:, x : x + 640].copy()).reformat(format="yuv420p") for x in range(250)
        ]
        for index in range(10 * 60 * 25):
            (frame := frames[index % 250]).pts, frame.time_base = index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    model, processor = prepare_model(modeling.SwinPDEModel(modeling.SwinPDEConfig(task="caption")))
    yield (
        "caption, a video of ten minutes",
        compare_interfaces(model, processor, [path], None, model.generate, rounds=2),
    )


def benchmark_search(root: Path) -> Timings:
    (model, processor), files = default_model.load_default_model(), write_images(root / "many", 50)
    index = ImageIndex(root / "many", model, processor, cache_dir=root / "indexes")
    yield (
        "matching, 8 images, 16 texts",
        compare_interfaces(model, processor, files[:8], [f"{n} {LONG_TEXT}" for n in range(16)], model),
    )
    contents, query = IndexContents([root] * 100_000, torch.randn(100_000, 1536), 0, []), torch.randn(1, 1536)
    yield (
        "ranking 100,000 vectors",
        measure_seconds(lambda: rank_vectors(index.model, contents, query, 10), rounds=9)[0],
    )
    index.update()
    yield "ImageIndex.search, 50 indexed images", measure_seconds(lambda: index.search("a dog on a beach"), rounds=9)[0]
    write_images(root / "few", 5, seed=1)
    for name, directory in (("5 images", "few"), ("50 images", "many"), ("the same again", "many")):
        yield f"mapvl search, {name}", measure_command_seconds("search", root / directory, "a dog on a beach")


def benchmark_reading(root: Path) -> Timings:
    yield "mapvl --help", measure_command_seconds("--help")
    for count in (10_000, 100_000):
        (directory := root / str(count)).mkdir()
        for index in range(count // 5):
            (directory / f"{index}.jpg").write_text(str(index))
        lines = (f"{index // 5}.jpg,a dog with ball number {index}\n" for index in range(count))
        (directory / "metadata.csv").write_text("file_name,caption\n" + "".join(lines))
        yield f"reading {count} rows", measure_seconds(partial(read_dataset, str(directory), ExampleSchema.CAPTION))[0]


if __name__ == "__main__":
    benchmarks = {
        "answering": benchmark_answering,
        "captioning": benchmark_captioning,
        "video": benchmark_video,
        "searching": benchmark_search,
        "rows": benchmark_reading,
    }
    use_huge_pages()
    use_fastest_matmul()
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
            for timing in benchmarks[name](Path(temporary)):
                print(json.dumps(timing), flush=True)
