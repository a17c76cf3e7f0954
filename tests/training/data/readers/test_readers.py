"""Caption and question tables in each file format, and the annotation formats of public datasets."""

import io
import json
import logging
import shutil
import tarfile

import datasets
import pytest

from mapvl.training.data.examples import ExampleSchema, get_unique_media
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.readers.table import ReadingOptions
from mapvl.training.utils.errors import UsageError
from tests.helpers import write_noise_image

ROWS = [("a.png", 'a "big" dog, running'), ("a.png", "NA"), ("b.png", "007; café")]


@pytest.fixture
def directory(tmp_path):
    for seed, name in enumerate(("a.png", "b.png")):
        write_noise_image(tmp_path / "data/images" / name, seed)
    return tmp_path / "data"


def read_image_bytes(directory, name):
    return (directory / "images" / name).read_bytes()


def assert_reads_expected_rows(source, directory, split="train", options=None):
    splits = read_dataset(str(source), ExampleSchema.CAPTION, options)
    assert list(splits) == [split]
    assert [(row.media_file.read_bytes(), row.text) for row in splits[split]] == [
        (read_image_bytes(directory, name), text) for name, text in ROWS
    ]
    assert len(get_unique_media(splits[split])) == 2


def build_arrow_dataset(directory, **extra):
    images = [{"bytes": read_image_bytes(directory, name), "path": name} for name, _ in ROWS]
    columns = {"image": images, "caption": [text for _, text in ROWS], **extra}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


QUOTED = '"a ""big"" dog, running"'
TABLES = {
    "plain.csv": f"image,caption\nimages/a.png,{QUOTED}\nimages/a.png,NA\nimages/b.png,007; café\n",
    "excel.csv": f'\ufeffFile Name;Caption;\r\nimages\\a.png;{QUOTED};\r\n;;\r\na.png;NA;\r\nB.PNG;"007; café";\r\n',
    "titled.csv": f"My photos, with text\n\nIMAGE , Text\na.png, {QUOTED}\n\na,NA\nb.png,007; café",
    "tabs.tsv": 'caption\tfilepath\na "big" dog, running\ta.png\nNA\ta.png\n007; café\tb.png\n',
    "rows.jsonl": "\n\n".join(json.dumps({"Image": name, "text": text}) for name, text in ROWS),
    "lists.json": json.dumps(
        [{"image": "a.png", "captions": [ROWS[0][1], "NA"]}, {"image": "b.png", "captions": [ROWS[2][1]]}]
    ),
    "columns.csv": f"image,caption_1,caption_2\na.png,{QUOTED},NA\nb.png,007; café,\n",
    "exported.csv": """image,captions\na.png,"['a ""big"" dog, running' 'NA']"\nb.png,['007; café']\n""",
}


@pytest.mark.parametrize("name", TABLES)
def test_table_format_variants_give_same_rows(directory, name):
    (directory / name).write_bytes(TABLES[name].encode())
    assert_reads_expected_rows(directory / name, directory)
    assert_reads_expected_rows(directory, directory)


def test_unclosed_quote_in_tsv_is_kept_as_text(directory):
    (directory / "a.tsv").write_text('image\tcaption\na.png\t"six inch nail\nb.png\ta dog\n')
    assert [row.text for row in read_dataset(str(directory), ExampleSchema.CAPTION)["train"]] == [
        '"six inch nail',
        "a dog",
    ]


def test_parquet_file_name_gives_split(directory):
    build_arrow_dataset(directory).to_parquet(directory / "test-00000-of-00001.parquet")
    assert_reads_expected_rows(directory, directory, "test")


def test_webdataset_shard_takes_precedence_over_download_log(directory):
    with tarfile.open(directory / "00000.tar", "w") as shard:
        for key, (name, text) in enumerate(ROWS):
            for suffix, data in (("png", read_image_bytes(directory, name)), ("txt", text.encode())):
                entry = tarfile.TarInfo(f"{key:09d}.{suffix}")
                entry.size = len(data)
                shard.addfile(entry, io.BytesIO(data))
    datasets.Dataset.from_dict({"url": ["u"]}).to_parquet(directory / "00000.parquet")
    assert_reads_expected_rows(directory, directory)


def test_caption_sidecars_give_one_row_per_line(directory):
    (directory / "images/a.txt").write_text(f"{ROWS[0][1]}\nNA\n")
    (directory / "images/b.txt").write_text(ROWS[2][1], encoding="utf-8")
    assert_reads_expected_rows(directory, directory)


def test_hub_dataset_class_labels_are_converted_to_names(directory, monkeypatch):
    rows = build_arrow_dataset(directory, hypothesis=["x", "y", "z"], label=[0, -1, 2])
    rows = rows.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"]))
    hub = {("org/name", "subset"): datasets.DatasetDict(dev=rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, **_: hub[name])
    assert_reads_expected_rows("org/name:subset", directory, "validation")
    examples = read_dataset("org/name:subset", ExampleSchema.HYPOTHESIS)["validation"]
    assert [(row.text, row.answers) for row in examples] == [("x", ("entailment",)), ("z", ("contradiction",))]


def test_image_list_column_gives_ordered_pair(directory):
    images = [
        [{"bytes": read_image_bytes(directory, name), "path": None} for name in names]
        for names in (("a.png", "b.png"), ("b.png", "a.png"))
    ]
    rows = datasets.Dataset.from_dict({"images": images, "sentence": ["x", "y"], "label": [True, False]})
    rows.to_parquet(directory / "train.parquet")
    first, second = read_dataset(str(directory), ExampleSchema.STATEMENT)["train"]
    assert [image_file.read_bytes() for image_file in first.media_files] == [
        read_image_bytes(directory, "a.png"),
        read_image_bytes(directory, "b.png"),
    ]
    assert (first.answers, second.answers, second.media_files) == (("true",), ("false",), first.media_files[::-1])


def test_reading_options_override_columns_and_image_directory(directory, tmp_path):
    table = tmp_path / "elsewhere/table.csv"
    table.parent.mkdir()
    table.write_text(TABLES["plain.csv"].replace("image,caption", "Bild,Titel"), encoding="utf-8")
    assert_reads_expected_rows(table, directory, options=ReadingOptions(("bild",), ("Titel",), image_dir=directory))


@pytest.mark.parametrize(
    ("name", "split"), [("smoke_test", "train"), ("dev-photos", "train"), ("Val2017", "validation")]
)
def test_root_directory_denotes_split_only_by_exact_name(directory, name, split):
    (directory / "metadata.csv").write_text(TABLES["plain.csv"], encoding="utf-8")
    directory = directory.rename(directory.with_name(name))
    assert_reads_expected_rows(directory, directory, split)


def test_same_file_name_resolves_within_each_split(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_noise_image(tmp_path / "images" / split / "1.png", seed)
        (tmp_path / f"{split}.csv").write_text("image,caption\n1.png,x\n")
    splits = read_dataset(str(tmp_path), ExampleSchema.CAPTION)
    assert splits["validation"][0].media_file.read_bytes() == (tmp_path / "images/val/1.png").read_bytes()
    assert splits["train"][0].media_file != splits["validation"][0].media_file


@pytest.mark.parametrize(
    ("name", "text", "schema", "message"),
    [
        (
            "t.csv",
            "image,titel\na.png,x",
            ExampleSchema.CAPTION,
            r"t.csv has no text column .* image, titel.*--text_column",
        ),
        ("t.csv", "image,caption\na.png,x\nb.png,one, two", ExampleSchema.CAPTION, "t.csv, line 3: 3 cells"),
        ("t.csv", 'image,caption\na.png,"x\nb.png,y', ExampleSchema.CAPTION, "t.csv, line 2: .*quotes"),
        ("t.csv", "image,caption\na.png,caf\udce9", ExampleSchema.CAPTION, "t.csv, line 2: not UTF-8"),
        ("t.csv", "image,caption\nhttps://example.org/a.png,x", ExampleSchema.CAPTION, "line 2: the image is a URL"),
        ("t.csv", "image,caption,split\na.png,x,other", ExampleSchema.CAPTION, "line 2: unknown split 'other'"),
        ("t.csv", "image,caption\n", ExampleSchema.CAPTION, "has no rows"),
        (
            "t.csv",
            "image,text,label\na.png,x,Neutral\nb.png,y,maybe",
            ExampleSchema.HYPOTHESIS,
            "line 3: unknown label 'maybe'",
        ),
        ("t.csv", "image,text,label\na.png,x,0", ExampleSchema.HYPOTHESIS, "line 2: unknown label '0'"),
        ("t.csv", "image,question,answer\na.png,x,1\nb.png,y,", ExampleSchema.QUESTION, "line 3: 'answer' is empty"),
        ("t.jsonl", '{"image": "a.png", "text": "x"}\n{oops', ExampleSchema.CAPTION, "t.jsonl, line 2: not valid JSON"),
        ("t.parquet", "not parquet", ExampleSchema.CAPTION, "cannot read .*t.parquet"),
    ],
)
def test_invalid_table_raises_with_location_and_cause(directory, name, text, schema, message):
    (directory / name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(UsageError, match=message):
        read_dataset(str(directory / name), schema)


def test_rows_without_consensus_are_skipped_and_counted(directory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mapvl"), "propagate", True)
    rows = [{"Flickr30K_ID": "a", "sentence2": "x", "gold_label": label} for label in ("-", "neutral", "-")]
    (directory / "snli_ve_dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with caplog.at_level(logging.INFO, "mapvl"):
        assert len(read_dataset(str(directory), ExampleSchema.HYPOTHESIS)["validation"]) == 1
    assert "skipped 2 rows" in caplog.text


def test_coco_directory_and_annotation_file_give_same_rows(shared):
    file = shared / "formats/coco/annotations/captions_val2017.json"
    expected = [
        (f"coco:{row['image_id']}", row["caption"].split()) for row in json.loads(file.read_text())["annotations"]
    ]
    for source in (file, shared / "formats/coco"):
        examples = read_dataset(str(source), ExampleSchema.CAPTION)["validation"]
        assert [(row.media_file.identity, row.text.split()) for row in examples] == expected
        assert len(get_unique_media(examples)) == 20


def test_karpathy_restval_split_is_training_data(shared, tmp_path):
    document = json.loads((shared / "formats/karpathy/dataset_flickr8k.json").read_text())
    for image, split in zip(document["images"], ["train", "restval", "restval", "val", "test"] * 3, strict=True):
        image["split"] = split
    (tmp_path / "dataset_flickr8k.json").write_text(json.dumps(document))
    shutil.copytree(shared / "formats/karpathy/images", tmp_path / "images", copy_function=shutil.copyfile)
    splits = read_dataset(str(tmp_path), ExampleSchema.CAPTION)
    assert {split: len(get_unique_media(rows)) for split, rows in splits.items()} == {
        "train": 9,
        "validation": 3,
        "test": 3,
    }
    assert len(splits["train"]) == 45


def test_vqav2_has_ten_answers_for_each_question(shared):
    examples = read_dataset(str(shared / "formats/vqav2"), ExampleSchema.QUESTION)["validation"]
    first = examples[0]
    assert (first.id, first.text, first.media_file.identity) == (393284000, "Is this a beach scene?", "coco:393284")
    assert first.answers == ("no",) * 10
    assert all(len(example.answers) == 10 and example.media_file.open() for example in examples)


@pytest.mark.parametrize(
    ("name", "schema", "row_counts"),
    [
        ("daquar", ExampleSchema.QUESTION, (6795, 2868)),
        ("snli-ve", ExampleSchema.HYPOTHESIS, (5725, 726)),
        ("flickr8k", ExampleSchema.CAPTION, (30000, 5000)),
    ],
)
def test_real_dataset_has_expected_row_counts_and_disjoint_splits(shared, name, schema, row_counts):
    splits = read_dataset(str(shared / "data" / name), schema)
    assert (len(splits["train"]), len(splits["validation"])) == row_counts
    assert not set(get_unique_media(splits["train"])) & set(get_unique_media(splits["validation"]))
    if name == "daquar":
        assert splits["train"][2].answers == ("book, scissor, papers, tape dispenser",)
