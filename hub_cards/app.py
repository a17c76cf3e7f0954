"""The Gradio demo of a checkpoint. A Space runs this file without the rest of mapvl."""

import html
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gradio as gr
from huggingface_hub import ModelCard, SpaceCard
from PIL import Image
from transformers import pipeline
from transformers.utils import cached_file

NUM_CAPTIONS = 5
EXAMPLE_DIRECTORY = tempfile.TemporaryDirectory(prefix="mapvl-")
HEIC_SUFFIXES = [".heic", ".heif", ".hif"]
MAX_UPLOAD = "500mb"
TEXT_FIELD_LABELS = {
    "image-text-matching": "Texts, one on each line",
    "visual-question-answering": "Question",
    "visual-entailment": "Statement",
    "visual-reasoning": "Statement about both images",
}
DESCRIPTION = (
    "The **confidence** is how often such an answer was correct on held-out data, and is valid only for similar data. "
    "The **score** is the model's own probability."
)


def build_demo(pipe: Any, checkpoint: str) -> gr.Blocks:
    """Returns the page for the pipeline `pipe`, with the examples from the card of `checkpoint`."""
    is_matching, has_text = pipe.task == "image-text-matching", pipe.task in TEXT_FIELD_LABELS
    has_multiple_captions = pipe.task == "captioning" and (not pipe.takes_video or pipe.model.is_trained("sampling"))
    options = {"num_captions": NUM_CAPTIONS} if has_multiple_captions else {}

    def predict(*values: Any) -> list[list[str]]:
        files, text = values[: pipe.images_per_input], values[-1].strip() if has_text else None
        if not all(files) or text == "":
            raise gr.Error("Fill in every field first.", print_exception=False)
        texts = [line for line in text.splitlines() if line.strip()] if is_matching and text else text
        contents = [Path(file).read_bytes() for file in files]  # An error must not name server paths.
        try:
            answers = pipe(contents if len(contents) > 1 else contents[0], texts, **options)
        except ValueError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from None
        return [
            [next(iter(answer.values())), format_percent(answer["confidence"]), format_percent(answer["score"])]
            for answer in answers
        ]

    with gr.Blocks(title="mapvl", analytics_enabled=False, delete_cache=(3600, 3600)) as blocks:
        gr.Markdown(f"# {pipe.task.replace('-', ' ').capitalize()}\n{DESCRIPTION}")
        with gr.Row():
            with gr.Column():
                fields = build_input_components(pipe)
                heic_buttons = {
                    field: gr.UploadButton(f"{field.label} from a HEIC file", size="sm", file_types=HEIC_SUFFIXES)
                    for field in fields
                    if isinstance(field, gr.Image)
                }
                button = gr.Button("Ask", variant="primary")
            table = gr.Dataframe(
                headers=["answer", "confidence", "score"],
                datatype="str",
                wrap=True,
                latex_delimiters=[],
                interactive=False,
            )
        button.click(predict, fields, table)
        for field, heic_button in heic_buttons.items():
            heic_button.upload(decode_heic, heic_button, field)
        if rows := load_examples(checkpoint):
            gr.Examples(rows, fields, cache_examples=False)
    return blocks


def build_input_components(pipe: Any) -> list[Any]:
    if pipe.takes_video:
        return [gr.Video(label="Video", sources=["upload"], height=320)]
    names = ["Image"] if pipe.images_per_input == 1 else ["Left image", "Right image"]
    images = [gr.Image(label=name, type="filepath", image_mode=None, format="png", height=320) for name in names]
    lines = 3 if pipe.task == "image-text-matching" else 1
    return [
        *images,
        *([gr.Textbox(label=TEXT_FIELD_LABELS[pipe.task], lines=lines)] if pipe.task in TEXT_FIELD_LABELS else []),
    ]


def decode_heic(path: str) -> Image.Image:
    """Most browsers cannot display HEIC, and `gr.Image` rejects a file whose MIME type the browser does not know."""
    try:
        # The checkpoint's processor has registered pillow-heif.
        with Image.open(path, formats=["HEIF"]) as image:
            return image.copy()
    except OSError, KeyError, ValueError, EOFError, RuntimeError, SyntaxError, Image.DecompressionBombError:
        raise gr.Error("Cannot read this file as a HEIC image.", print_exception=False) from None


def load_examples(checkpoint: str) -> list[list[str]]:
    """Returns the card's examples. Their files are copied to a temporary directory, from which Gradio may serve."""
    card = cached_file(checkpoint, "README.md", _raise_exceptions_for_missing_entries=False)
    rows = []
    for entry in (ModelCard.load(card).data.get("widget") or ()) if card else ():
        names = [entry[key] for key in ("src", "second_src") if key in entry]
        if names and all(re.fullmatch(r"example-\d+\.\w+", name) for name in names):
            files = [shutil.copy(cached_file(checkpoint, name), Path(EXAMPLE_DIRECTORY.name, name)) for name in names]
            text = entry["candidate_labels"].replace(", ", "\n") if "candidate_labels" in entry else entry.get("text")
            rows.append([*map(str, files), *([text] if text else [])])
    return rows


def format_percent(probability: float | None) -> str:
    return "not calibrated" if probability is None else f"{probability:.0%}"


if __name__ == "__main__":
    (model,) = SpaceCard.load(Path(__file__).with_name("README.md")).data.models
    build_demo(pipeline(model=model, trust_remote_code=True), model).launch(max_file_size=MAX_UPLOAD)
