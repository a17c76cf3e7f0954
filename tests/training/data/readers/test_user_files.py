"""Datasets as users and their tools save them, and the report on what was read."""

import io
import json
import logging
import pickle
import tarfile
import unicodedata
import zipfile
from pathlib import PurePath

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset, select_split
from mapvl.training.data.readers import arrow_files
from mapvl.training.data.readers.table import ReadingOptions
from mapvl.training.data.shards import list_shards
from mapvl.training.data.splits import HoldoutRatios, build_splits
from mapvl.training.engine.fault_tolerance import UnreadableImageTracker
from mapvl.training.utils.errors import UsageError
from tests.helpers import run_cli, run_cli_expecting_error


def write_files(root, *image_names, files=None):
    """The content of each image is its name, which identifies the file that a row resolves to."""
    for name, content in ({name: name for name in image_names} | (files or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def build_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, text in members.items():
            (member := tarfile.TarInfo(name)).size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def build_parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def build_workbook(sheets):
    def format_cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    entries = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{name}" Type="{namespace}/worksheet" Target="worksheets/{name}.xml"/>' for name in sheets
    )
    link = f'<Relationship Id="main" Type="{namespace}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{namespace}"><sheets>{entries}</sheets></workbook>')
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, rows in sheets.items():
            cells = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
    return buffer.getvalue()


def inspect_dataset(source, *options):
    return run_cli("inspect", source, "--json", *options)


def read_rows(source, **options):
    splits = read_dataset(str(source), ExampleSchema.CAPTION, ReadingOptions(**options))
    return {split: [(row.media_file.read_bytes().decode(), row.text) for row in rows] for split, rows in splits.items()}


def stream_rows(source):
    shards = list_shards(str(source), ExampleSchema.CAPTION, ReadingOptions())
    return [(split, row.media_file.read_bytes().decode(), row.text) for shard in shards for split, row in shard.read()]


def get_training_texts(splits, train_split="train"):
    return [
        row.text
        for row in build_splits({"d": splits}, train_split, HoldoutRatios(0, 0), UnreadableImageTracker(0)).train
    ]


def build_hub_split(*names):
    return datasets.Dataset.from_dict({"jpg": [name.encode() for name in names], "caption": list(names)})


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Val d'Isere", "Dev's birthday", "test tubes", "train station", "Test 2", "__best"], {"train": 6}),
        (["train_images", "val2017", "Test Set"], {"train": 1, "validation": 1, "test": 1}),
        (["cars_train", "cars_test", "coco_val2014"], {"train": 1, "validation": 1, "test": 1}),
    ],
)
def test_directory_denotes_split_only_by_whole_name_or_pattern(tmp_path, directories, expected):
    write_files(tmp_path, files={f"{name}/1.{suffix}": name for name in directories for suffix in ("png", "txt")})
    assert inspect_dataset(tmp_path)["splits"] == expected


@pytest.mark.parametrize("backup", ["captions - Copy.csv", "captions (1).csv", "captions_old.csv", "export.json"])
def test_duplicate_table_is_ignored_and_logged(tmp_path, backup, caplog, monkeypatch):
    old = '[{"image": "a.png", "caption": "old"}]' if backup.endswith("json") else "image,caption\na.png,old"
    write_files(tmp_path, "a.png", files={"captions.csv": "image,caption\na.png,new\na.png,", backup: old})
    monkeypatch.setattr(logging.getLogger("mapvl"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "mapvl"):
        assert read_rows(tmp_path) == {"train": [("a.png", "new")]}
    for text in (f"read {tmp_path}/captions.csv", f"ignored {tmp_path / backup}", "train 1", "1 row (empty text)"):
        assert text in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("captions.txt", 'image,caption\na.png,one\nb.png,"two, ""2"""'),
        ("Flickr8k.token.txt", 'a.png#0\tone\r\nb.png#0\ttwo, "2"\r\n'),
        ("results.token", 'a.png#0\tone\nb.png#0\ttwo, "2"'),
    ],
)
def test_text_file_is_read_as_table(tmp_path, name, text):
    write_files(
        tmp_path,
        "Images/a.png",
        "Images/b.png",
        files={name: text, "notes.txt": "See a, b", "info.json": '{"description": "x"}'},
    )
    assert read_rows(tmp_path) == {"train": [("Images/a.png", "one"), ("Images/b.png", 'two, "2"')]}


def test_flickr8k_split_lists_assign_splits(tmp_path):
    files = {"Flickr8k.token.txt": "a.png#0\tx\nb.png#0\ty", "Flickr_8k.testImages.txt": "b.png\n"}
    assert read_rows(write_files(tmp_path, "a.png", "b.png", files=files)) == {
        "train": [("a.png", "x")],
        "test": [("b.png", "y")],
    }


@pytest.mark.parametrize(("table_form", "file_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_file_names_match_in_any_unicode_normalization(tmp_path, table_form, file_form):
    name, table = unicodedata.normalize(file_form, "été/ダンス.png"), "image,caption\nété/ダンス.png,x"
    write_files(tmp_path, name, files={"metadata.csv": unicodedata.normalize(table_form, table)})
    assert read_rows(tmp_path) == {"train": [(name, "x")]}


def test_invalid_and_empty_rows_are_counted_by_reason(tmp_path):
    captions = ['"x"', "null", "NaN", '" "', "[]", r'"cut \ud83d"']
    lines = [f'{{"image": "a.HEIC", "caption": {caption}}}' for caption in captions]
    write_files(tmp_path, "a.HEIC", "b.CR2", "c.cr2", files={"metadata.jsonl": "\n".join(lines)})
    assert inspect_dataset(tmp_path) == {
        "splits": {"train": 1},
        "files": [str(tmp_path / "metadata.jsonl")],
        "ignored_files": [],
        "skipped": {"empty text": 4, "unpaired surrogate in text": 1, "unsupported format .cr2": 2},
        "examples": [{"split": "train", "image": str(tmp_path / "a.HEIC"), "text": "x"}],
    }


@pytest.mark.parametrize(
    "training_files",
    [
        {"train.csv": "image,caption\na.png,x\nb.png,y"},
        {"metadata.csv": "image,caption\na.png,x\nb.png,y"},
        {"a.txt": "x", "b.TXT": "y"},
        {"0.tar": build_tar({"a.png": "a.png", "a.txt": "x", "b.png": "b.png", "b.txt": "y"})},
    ],
)
def test_validation_table_of_another_format_stays_out_of_training(tmp_path, training_files):
    files = training_files | {"validation.json": '[{"image": "b.png", "caption": "z"}]'}
    write_files(tmp_path, "a.png", "b.png", files=files)
    assert get_training_texts(read_dataset(str(tmp_path), ExampleSchema.CAPTION)) == ["x"]
    assert ("validation", "b.png", "z") in stream_rows(tmp_path)
    (tmp_path / "validation.json").write_text('[{"image": "b.png", "titel": "z"}]')
    assert "validation.json has no text column" in run_cli_expecting_error("inspect", tmp_path)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (["rose/1.png", "tulip/1.heic", "@eaDir/1.png", "#recycle/1.png", "$RECYCLE.BIN/1.png"], ["rose", "tulip"]),
        (["A/1.png", "B/1.png", "a/1.png"], ["A", "b", "a"]),
        (["test tube/1.png", "train station/1.png"], ["test tube", "train station"]),
    ],
)
def test_class_directories_give_expected_labels(tmp_path, images, expected):
    report = inspect_dataset(write_files(tmp_path, *images), "--task", "classification")
    assert [(row["split"], row["label"]) for row in report["examples"]] == [("train", label) for label in expected]


def test_unrelated_quotes_do_not_merge_rows(tmp_path):
    text = 'image,caption\na.png,"Big sale\nb.png,a cat\nc.png,a pipe of 12"\n'
    write_files(tmp_path, "a.png", "b.png", "c.png", files={"1.tsv": text.replace(",", "\t"), "2.csv": text})
    assert [text for _, text in read_rows(tmp_path / "1.tsv")["train"]] == ['"Big sale', "a cat", 'a pipe of 12"']
    assert "2.csv, line 2" in run_cli_expecting_error("inspect", tmp_path / "2.csv")
    write_files(tmp_path, files={"2.csv": 'image,caption\na.png,"one,\ntwo"'})
    assert read_rows(tmp_path / "2.csv") == {"train": [("a.png", "one, two")]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("metadata.csv", "image,caption\nA.JPG,café €"), ("A.TXT", "café €")])
def test_encoding_option_decodes_text_files(tmp_path, encoding, name, text):
    write_files(tmp_path, "A.JPG", files={name: text.encode(encoding)})
    assert inspect_dataset(tmp_path, "--encoding", encoding)["examples"][0]["text"] == "café €"
    assert "--encoding cp1252" in run_cli_expecting_error("inspect", tmp_path)
    assert "--encoding 'nonesuch'" in run_cli_expecting_error("inspect", tmp_path, "--encoding", "nonesuch")


def test_workbook_sheets_are_tables(tmp_path):
    sheets = {
        "Photos": [["My photos"], ["File Name", "Caption"], [7, "café"]],
        "val": [["image", "caption"], ["b.png", 42]],
        "Notes": [["nothing here"]],
    }
    write_files(tmp_path, "7.png", "b.png", files={"metadata.xlsx": build_workbook(sheets)})
    assert read_rows(tmp_path) == {"train": [("7.png", "café")], "validation": [("b.png", "42")]}
    assert inspect_dataset(tmp_path)["ignored_files"] == [f"{tmp_path}/metadata.xlsx[Notes]"]


@pytest.mark.parametrize(
    ("table", "prefix", "directory", "other_image"),
    [
        ("2024/metadata.csv", "", "2024", "2023/1.png"),
        ("2024/metadata.csv", "", "2024", "1.png"),
        ("2024/metadata.csv", "", "2024/images", "2023/images/1.png"),
        ("metadata.csv", "", ".", "old/1.png"),
        ("captions.txt", "", "Images", "old/1.png"),
        ("metadata.csv", "2024/", "2024", "backup/2024/1.png"),
        ("metadata.csv", "A/", "A", "a/1.png"),
        ("metadata.csv", "C:\\Photos\\2024\\", "2024", "2023/1.png"),
    ],
)
def test_missing_image_is_not_replaced_by_same_name_elsewhere(tmp_path, table, prefix, directory, other_image):
    text = f"image,caption\n{prefix}1.png,deleted\n{prefix}2.png,kept"
    report = inspect_dataset(write_files(tmp_path, f"{directory}/2.png", other_image, files={table: text}))
    assert [row["image"] for row in report["examples"]] == [str(tmp_path / directory / "2.png")]
    assert (report["splits"], report["skipped"]) == ({"train": 1}, {"missing image": 1})


def test_equal_stems_take_linear_number_of_operations(tmp_path, monkeypatch):
    """Counts `Path.parts` accesses, which every comparison of paths makes, because a count has no timing noise."""

    def count_operations(album_count):
        rows = "".join(f"album{index}/1.png,x\n" for index in range(album_count))
        images = (f"images/album{index}/1.png" for index in range(album_count))
        root = write_files(tmp_path / str(album_count), *images, files={"a.csv": f"image,caption\n{rows}"})
        accesses.clear()
        assert len(set(read_rows(root)["train"])) == album_count
        return len(accesses)

    accesses, get_parts = [], PurePath.parts.fget
    monkeypatch.setattr(PurePath, "parts", property(lambda path: accesses.append(1) or get_parts(path)))
    assert 0 < count_operations(200) <= 12 * count_operations(20)


def test_nlvr2_test_splits_stay_separate(tmp_path):
    for name in ("train", "test1", "test2"):
        row = {"identifier": f"{name}-1-0-0", "sentence": name, "left_url": "", "label": "True"}
        images = [f"{name}/{name}-1-0-img{side}.png" for side in (0, 1)]
        write_files(tmp_path, *images, files={f"{name}.json": f"{json.dumps(row)}\n" * 2})
    splits = read_dataset(str(tmp_path), ExampleSchema.STATEMENT)
    assert list(splits) == ["train", "test1", "test2"]
    assert select_split("d", splits, "test2", "--split")[0].media_file.read_bytes() == b"test2/test2-1-0-img0.png"
    with pytest.raises(UsageError, match="test1 or test2"):
        select_split("d", splits, "test", "--split")


def test_unknown_hub_split_is_selectable_and_not_training_data(monkeypatch):
    hub = {"train": build_hub_split("a", "b"), "challenge": build_hub_split("b", "c")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: hub)
    splits = read_dataset("org/name", ExampleSchema.CAPTION)
    assert get_training_texts(splits) == ["a"]
    assert get_training_texts(splits, "challenge") == ["b", "c"]
    assert select_split("d", splits, "challenge", "--split") == splits["challenge"]
    hub = {split: rows.to_iterable_dataset() for split, rows in hub.items()}
    assert [split for split, *_ in stream_rows("org/name")] == ["train", "train", "challenge", "challenge"]


@pytest.mark.parametrize("name", ["org/name:en@refs/convert/parquet", "org/name@refs/convert/parquet:en"])
def test_hub_revision_is_passed_to_datasets(name, monkeypatch):
    hub = {("org/name", "en", "refs/convert/parquet"): {"train": build_hub_split("a")}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, revision, **_: hub[*names, revision])
    assert read_rows(name) == {"train": [("a", "a")]}


def test_save_to_disk_directories_are_read(tmp_path):
    build_hub_split("a").save_to_disk(tmp_path / "single")
    datasets.DatasetDict(train=build_hub_split("a"), testdev=build_hub_split("b")).save_to_disk(tmp_path / "dict")
    assert read_rows(tmp_path / "single") == {"train": [("a", "a")]}
    assert read_rows(tmp_path / "dict") == {"train": [("a", "a")], "testdev": [("b", "b")]}


DOWNLOAD_LOG = build_parquet(caption=["failed", "x"], url=["u", "v"], key=["0", "1"])
IMG2DATASET_OUTPUTS = {
    "webdataset": {
        "00000.tar": build_tar({}),
        "00000.parquet": DOWNLOAD_LOG,
        "00001.tar": build_tar({"1.jpg": "image", "1.json": '{"width": 1}', "1.txt": "x"}),
        "00001.parquet": DOWNLOAD_LOG,
    },
    "parquet": {"00000.parquet": build_parquet(caption=["failed", "x"], jpg=[None, b"image"], txt=[None, "x"])},
    "files": {"00000.parquet": DOWNLOAD_LOG, "00000/1.jpg": "image", "00000/1.txt": "x", "00000/1.json": "{}"},
}


@pytest.mark.parametrize("output_format", IMG2DATASET_OUTPUTS)
def test_img2dataset_output_is_read_and_streamed(tmp_path, output_format):
    root = write_files(
        tmp_path / "val", files=IMG2DATASET_OUTPUTS[output_format] | {"00000_stats.json": '{"count": 2}'}
    )
    assert read_rows(root) == {"validation": [("image", "x")]}
    assert stream_rows(root) == [("validation", "image", "x")]


def test_webdataset_has_dotted_keys_mixed_formats_and_one_caption_per_line(tmp_path):
    members = {"./22.05.jpg": "a", "./22.06.png": "b", "./22.05.txt": "1\n2\n", "./22.06.txt": "3", "./._22.05.txt": ""}
    write_files(tmp_path, files={"test/0.tar": build_tar(members), "test/nshards.txt": "1"})
    assert stream_rows(tmp_path) == [("test", "a", "1"), ("test", "a", "2"), ("test", "b", "3")]
    assert read_rows(tmp_path) == {"test": [("a", "1"), ("a", "2"), ("b", "3")]}


def test_clip_benchmark_class_indices_resolve_to_names(tmp_path, monkeypatch):
    members = {"s0.webp": "a", "s0.cls": "1", "s1.webp": "b", "s1.cls": "0"}
    write_files(tmp_path, files={"test/0.tar": build_tar(members), "classnames.txt": "tabby cat\ndog\n"})
    rows = datasets.Dataset.from_dict({"__key__": ["s0", "s1"], "webp": [b"a", b"b"], "cls": [1, 0]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"test": rows})
    monkeypatch.setattr(arrow_files, "hf_hub_download", lambda _, name, **__: tmp_path / name)
    for source in (tmp_path, tmp_path / "test", "org/name"):
        report = inspect_dataset(source, "--task", "classification")
        assert [row["label"] for row in report["examples"]] == ["dog", "tabby cat"]


@pytest.mark.parametrize("layout", ["parquet", "tar", "save_to_disk"])
def test_pickled_examples_do_not_contain_image_bytes(tmp_path, layout):
    """Dataloader workers receive the examples by pickle."""
    images = [str(index) * 500_000 for index in range(2)]
    rows = datasets.Dataset.from_dict({"jpg": [image.encode() for image in images], "caption": ["x", "y"]})
    if layout == "tar":
        write_files(
            tmp_path, files={"0.tar": build_tar({"0.jpg": images[0], "0.txt": "x", "1.jpg": images[1], "1.txt": "y"})}
        )
    elif layout == "parquet":
        rows.to_parquet(tmp_path / "0.parquet")
    else:
        rows.save_to_disk(tmp_path)
    pickled = pickle.dumps(read_dataset(str(tmp_path), ExampleSchema.CAPTION)["train"])
    assert len(pickled) < 10_000
    assert [row.media_file.read_bytes().decode() for row in pickle.loads(pickled)] == images


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        (r'{"image": "a\u0000.png", "caption": "x"}', "NUL"),
        ("[" * 1_000_000, "nested too deeply"),
        ('{"image": "a.png", "caption": ' + "[" * 2000 + "]" * 2000 + "}", "nested too deeply"),
        ('{"image": "a.png", "caption": ' + "1" * 5000 + "}", "4,300 digits"),
    ],
    ids=["nul", "deep-line", "deep-cell", "long-number"],
)
def test_pathological_row_gives_one_line_error(tmp_path, second_line, message):
    write_files(tmp_path, "a.png", files={"a.jsonl": '{"image": "a.png", "caption": "x"}\n' + second_line})
    error = run_cli_expecting_error("inspect", tmp_path)
    assert "a.jsonl, line 2" in error
    assert message in error
