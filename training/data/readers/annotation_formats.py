"""Reads the annotation formats of the datasets that the papers use."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mapvl.training.data.readers.table import LocatedRecord, Record, enumerate_records
from mapvl.training.data.readers.text_files import JsonLines, read_json, read_text
from mapvl.training.data.report import DatasetReport
from mapvl.training.utils.errors import UsageError

# The annotation files to read from a directory that also contains other tables.
ANNOTATION_FILE_NAMES = {
    "karpathy": r"dataset_(coco|flickr8k|flickr30k)\.json",
    "coco": r"captions_\w+\.json",
    "visual genome": r"region_descriptions\.json",
    "vqa": r".*OpenEnded.*_questions\.json",
    "snli-ve": r"snli_ve_\w+\.jsonl",
    "nlvr2": r"(train|dev|test[12])\.json",
    "msr-vtt": r"\w*videodatainfo\w*\.json",
    "flickr8k": r"Flickr8k\.token\.txt",
}
TOKEN_LINE = re.compile(r"([^\t\n]+)#\d+\t([^\t\n]*)\t*")


def read_token_file(path: Path, text: str, report: DatasetReport) -> list[LocatedRecord] | None:
    """Parses Flickr's lines of `image#number`, a tab and a caption. Returns `None` if `text` has another format."""
    if not TOKEN_LINE.match(text.lstrip()):
        return None
    splits: dict[str, str] = {}
    for split in ("train", "dev", "test"):
        if (split_file := path.with_name(f"Flickr_8k.{split}Images.txt")).is_file():
            splits |= dict.fromkeys(read_text(split_file).split(), split)
            report.ignored_files.pop(str(split_file), None)
            report.files[str(split_file)] = "assigns images to a split"
    rows: list[LocatedRecord] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if match := TOKEN_LINE.fullmatch(line):
            record = {"image": match[1], "caption": match[2]}
            rows.append((f"line {number}", record | {"split": splits.get(match[1], "train")} if splits else record))
        elif line.strip():
            raise UsageError(f"{path}, line {number}: expected `image#number`, a tab and a caption")
    return rows


def read_annotation_rows(path: Path, document: Any) -> list[LocatedRecord] | None:
    """Returns the rows of a JSON `document` with the default column names, or `None` if it is in no known format."""
    try:
        if isinstance(document, JsonLines):
            if document and has_keys(document[0][1], "identifier", "sentence", "left_url"):
                return [(location, convert_nlvr2_row(row)) for location, row in document]
        elif has_keys(document, "images", "annotations"):
            return enumerate_records("annotation", read_coco(document))
        elif has_keys(document, "images") and has_keys(get_first(document["images"]), "sentences", "filename"):
            return enumerate_records("image", read_karpathy(document))
        elif has_keys(document, "questions") and has_keys(get_first(document["questions"]), "image_id", "question_id"):
            return enumerate_records("question", read_vqa(path, document))
        elif has_keys(document, "videos", "sentences"):
            return enumerate_records("sentence", read_msr_vtt(document))
        elif has_keys(get_first(document), "regions"):
            return enumerate_records("image", read_visual_genome(path, document))
    except KeyError as error:
        raise UsageError(f"{path} is missing the key or id {error}") from None
    except UsageError:
        raise
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} does not match its annotation format: {error}") from None
    return None


def has_keys(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def get_first(values: Any) -> Any:
    return values[0] if isinstance(values, list) and values else None


def read_coco(document: Record) -> Iterator[Record]:
    names = {image["id"]: image["file_name"] for image in document["images"]}
    for annotation in document["annotations"]:
        yield {"image": names[annotation["image_id"]], "caption": annotation["caption"]}


def read_karpathy(document: Record) -> Iterator[Record]:
    for image in document["images"]:
        yield {
            "image": str(Path(image.get("filepath", ""), image["filename"])),
            "caption": [sentence["raw"] for sentence in image["sentences"]],
            "split": image["split"],
            "coco_id": image.get("cocoid"),
            "flickr_id": Path(image["filename"]).stem if document.get("dataset") == "flickr30k" else None,
        }


def read_visual_genome(path: Path, document: list[Record]) -> Iterator[Record]:
    """Yields the region captions of each image. `image_data.json`, if present, gives the COCO and Flickr ids."""
    metadata_path = path.with_name("image_data.json")
    sources = (
        {row.get("image_id", row.get("id")): row for row in read_json(metadata_path)} if metadata_path.exists() else {}
    )
    for image in document:
        if regions := image["regions"]:
            image_id = regions[0]["image_id"]
            source = sources.get(image_id, {})
            yield {
                "image": str(image_id),
                "caption": [region["phrase"] for region in regions],
                "coco_id": source.get("coco_id"),
                "flickr_id": source.get("flickr_id"),
                "unattributed": not source,
            }


def read_vqa(path: Path, document: Record) -> Iterator[Record]:
    """Yields the questions, with the answers from the annotations file if there is one. Test splits have none."""
    answers_path = path.with_name(re.sub("OpenEnded_", "", path.name).replace("questions", "annotations"))
    answers = None
    if answers_path != path and answers_path.exists():
        answers = {row["question_id"]: row["answers"] for row in read_json(answers_path)["annotations"]}
    image_set = document["data_subtype"].replace("-dev", "")
    for question in document["questions"]:
        row = question | {"image": f"COCO_{image_set}_{question['image_id']:012d}.jpg"}
        yield row if answers is None else row | {"answers": answers.get(question["question_id"])}


def read_msr_vtt(document: Record) -> Iterator[Record]:
    splits = {video["video_id"]: video["split"] for video in document["videos"]}
    for sentence in document["sentences"]:
        yield {"video": sentence["video_id"], "caption": sentence["caption"], "split": splits[sentence["video_id"]]}


def convert_nlvr2_row(row: Record) -> Record:
    """Adds the image names: sentence `dev-850-0-1` describes `dev-850-0-img0` and `dev-850-0-img1`."""
    pair = row["identifier"].rpartition("-")[0]
    return row | {"left_image": f"{pair}-img0", "right_image": f"{pair}-img1"}
