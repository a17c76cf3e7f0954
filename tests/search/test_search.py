"""`ImageIndex`, its stored vectors, and `mapvl search`."""

import io
import json
import os
import shutil
import sqlite3
import time
from contextlib import closing, redirect_stderr
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from mapvl import ImageIndex
from mapvl.modeling import MapModel
from mapvl.modeling.calibration import calibrate_logits
from mapvl.processing import MapImageProcessor
from mapvl.search import default_model, image_index, vector_store
from mapvl.search.scanning import scan_directory
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.utils.errors import UsageError
from tests.helpers import (
    MARKUP_INJECTION_TEXT,
    ROOT,
    make_tiny_map_config,
    run_cli,
    run_cli_expecting_error,
    write_noise_image,
)

STORED = ROOT / "tests" / "stored"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(vector_store, "INDEX_DIR", tmp_path / "indexes")
    for seed in range(12):
        write_noise_image(
            tmp_path / "images" / ("sub" if seed % 2 else "") / f"{seed}.{'PNG' if seed else 'jpg'}", seed
        )
    return tmp_path / "images"


@pytest.fixture
def run_search(directory, monkeypatch):
    """Returns a function that runs `mapvl search`, and returns its hits and the number of encoded images."""
    counts, encode = [], vector_store.encode_images
    monkeypatch.setattr(vector_store, "encode_images", lambda *args: counts.append(len(args[-1])) or encode(*args))

    def run_command(*options, query="a red circle", model=STORED / "map-format-1", root=directory):
        counts.clear()
        return run_cli("search", root, query, "--model", model, "--json", "--top_k", 99, *options), sum(counts)

    return run_command


def test_search_scores_equal_model_logits(run_search, map_checkpoint):
    hits, _ = run_search(model=map_checkpoint)
    model, processor = load_checkpoint(str(map_checkpoint), base_only=True)
    logits = model(**processor([hit["path"] for hit in hits], "a red circle", return_tensors="pt")).logits_per_text[0]
    assert [hit["score"] for hit in hits] == pytest.approx(logits.sort(descending=True).values.tolist(), abs=1e-3)
    assert [hit["score"] for hit in hits] == pytest.approx(logits.tolist(), abs=1e-3)
    assert len(hits) == 12
    assert {hit["confidence"] for hit in hits} == {None}
    assert run_search(query=hits[5]["path"], model=map_checkpoint)[0][0]["path"] == hits[5]["path"]


def test_only_new_content_is_encoded_and_each_model_has_its_own_index(run_search, directory, univl_runs):
    first_hits, encoded_count = run_search()
    assert (encoded_count, run_search(), run_search(root=directory / "sub")[1]) == (12, (first_hits, 0), 0)
    write_noise_image(directory.with_name("images2") / "other.png", 50)
    assert run_search(root=directory.with_name("images2"))[1] == 1
    write_noise_image(directory / "new.png", 20)
    assert run_search()[1] == 1
    times = (directory / "2.PNG").stat()
    write_noise_image(directory / "2.PNG", 21)
    os.utime(directory / "2.PNG", ns=(times.st_atime_ns, times.st_mtime_ns))
    (directory / "4.PNG").rename(directory / "moved.png")
    shutil.rmtree(directory / "sub")
    hits, encoded_count = run_search("--prune")
    assert (encoded_count, {Path(hit["path"]) for hit in hits}) == (1, set(directory.iterdir()))
    with closing(sqlite3.connect(next(vector_store.INDEX_DIR.iterdir()))) as connection:
        assert connection.execute("SELECT count(*) FROM vectors").fetchone() == (8,)
    assert run_search(model=univl_runs["pretraining"][0])[1] == run_search("--reduced_jpeg")[1] == 7


def test_unreadable_files_are_logged_and_skipped(run_search, directory):
    run_search()
    (directory / "2.PNG").write_text("<html>")
    (directory / "link.jpg").symlink_to("nowhere")
    with redirect_stderr(io.StringIO()) as log:
        assert len(run_search()[0]) == 11
    assert "2.PNG: its content is not an image" in log.getvalue()
    assert "link.jpg: No such file" in log.getvalue()


def get_names(hits):
    return {Path(hit["path"]).name for hit in hits}


@pytest.mark.parametrize("mount_point", ["removed", "empty", "link", "other drive"])
def test_unmounted_drive_keeps_its_vectors(run_search, directory, tmp_path, mount_point):
    expected, _ = run_search()
    drive = (directory / "sub").rename(tmp_path / "drive")
    if mount_point == "link":
        (directory / "sub").symlink_to(tmp_path / "unmounted")
    elif mount_point != "removed":
        (directory / "sub").mkdir()
    if mount_point == "other drive":
        shutil.copy(directory / "2.PNG", directory / "sub" / "1.PNG")
    assert len(run_search()[0]) == 6 + (mount_point == "other drive")
    if mount_point != "removed":
        (directory / "sub").rename(tmp_path / "mount_point")
    drive.rename(directory / "sub")
    assert run_search() == (expected, 0)


@pytest.mark.parametrize("options", [(), ("--prune",)])
def test_concurrent_search_does_not_lose_moved_image(run_search, directory, tmp_path, monkeypatch, options):
    """The second search runs after the first has listed the stored vectors and before it writes the new path."""
    run_search()
    (tmp_path / "album").mkdir()
    (directory / "2.PNG").rename(tmp_path / "album" / "moved.png")
    prefetch_batches = vector_store.prefetch_batches

    def run_second_search(*args):
        monkeypatch.setattr(vector_store, "prefetch_batches", prefetch_batches)
        assert len(run_search(*options)[0]) == 11
        return prefetch_batches(*args)

    monkeypatch.setattr(vector_store, "prefetch_batches", run_second_search)
    assert get_names(run_search(root=tmp_path / "album")[0]) == {"moved.png"}


def test_interrupted_search_keeps_encoded_vectors(run_search, monkeypatch):
    encode = vector_store.encode_images

    def fail_on_second_batch(model, images, batch):
        if len(batch) < vector_store.CPU_BATCH_SIZE:
            raise RuntimeError("interrupted")
        return encode(model, images, batch)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(vector_store, "encode_images", fail_on_second_batch)
        run_search()
    assert run_search()[1] == 12 - vector_store.CPU_BATCH_SIZE


def test_path_without_vector_is_encoded_again(run_search):
    run_search()
    with closing(sqlite3.connect(next(vector_store.INDEX_DIR.iterdir()))) as connection, connection:
        connection.execute("DELETE FROM vectors WHERE rowid = 1")
    hits, encoded_count = run_search()
    assert (len(hits), encoded_count) == (12, 1)


def test_unreadable_directory_is_logged_and_keeps_its_vectors(run_search, directory, monkeypatch):
    run_search()
    scandir = os.scandir

    def deny_subdirectory(path):  # File modes do not restrict root.
        if path == str(directory / "sub"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch, redirect_stderr(io.StringIO()) as log:
        patch.setattr(os, "scandir", deny_subdirectory)
        assert len(run_search()[0]) == 6
    assert f"cannot read {directory / 'sub'}: Permission denied" in log.getvalue()
    assert run_search()[1] == 0


def test_search_includes_user_directories_and_heic_and_skips_system_directories(run_search, directory):
    expected = get_names(run_search()[0]) | {"__best.png", "phone.HEIC"}
    for name in ("__best", "@eaDir", "#recycle", "$RECYCLE.BIN", "__MACOSX", ".thumbnails"):
        write_noise_image(directory / name / f"{name}.png", 40)
    Image.new("RGB", (64, 48), "red").save(directory / "phone.HEIC")
    (directory / "camera.NEF").touch()
    with redirect_stderr(io.StringIO()) as log:
        hits, _ = run_search(query=directory / "phone.HEIC")
    assert get_names(hits) == expected
    assert "1 file(s) in the unsupported format .nef" in log.getvalue()


def test_exclude_accepts_names_paths_and_globs_and_keeps_vectors(run_search, directory, monkeypatch):
    write_noise_image(directory / "sub" / "[old]" / "old.png", 40)
    monkeypatch.chdir(directory.parent)
    all_names = get_names(run_search()[0])
    in_subdirectory = {f"{seed}.PNG" for seed in range(1, 12, 2)} | {"old.png"}
    cases = dict.fromkeys(("sub", "sub/", "images/sub", directory / "sub", directory / "s*", "sub/**"), in_subdirectory)
    for pattern, excluded in (cases | {"[old]": {"old.png"}, "1*.PNG": {"1.PNG", "10.PNG", "11.PNG"}}).items():
        assert get_names(run_search("--exclude", pattern, "--exclude", "*.jpg")[0]) == all_names - excluded - {"0.jpg"}
    with redirect_stderr(io.StringIO()) as log:
        assert run_search("--exclude", "typo")[1] == 0
    assert "--exclude typo matched nothing" in log.getvalue()


def test_query_must_be_utf8_unless_it_is_a_path(run_search, directory):
    name = os.fsdecode(b"caf\xe9")
    assert "not valid UTF-8" in run_cli_expecting_error("search", directory, name, "--model", STORED / "map-format-1")
    assert len(run_search(query=write_noise_image(directory / f"{name}.png", 40))[0]) == 13


def test_indexing_time_does_not_grow_with_stored_vector_count(tmp_path, monkeypatch):
    """Copying the stored digests for each batch would make indexing quadratic."""
    monkeypatch.setattr(vector_store, "encode_images", lambda model, images, batch: torch.zeros(len(batch), 2))
    model, images = SimpleNamespace(device=torch.device("cpu")), SimpleNamespace(load_and_resize=lambda *_: 0)
    (directory := tmp_path / "images").mkdir()
    for number in range(3000):
        (directory / f"{number}.jpg").write_text(str(number))
    seconds = []
    for stored_count in (0, 100_000):
        with vector_store.VectorStore(tmp_path / f"{stored_count}.sqlite") as store:
            with store.transaction() as connection:
                connection.executemany("INSERT INTO vectors VALUES (?, '')", ((str(n),) for n in range(stored_count)))
            start = time.process_time()
            assert store.update_directory(directory, scan_directory(directory), model, images).encoded_count == 3000
            seconds.append(time.process_time() - start)
    assert seconds[1] < 3 * seconds[0]


def test_contact_sheet_escapes_file_names_and_query(run_search, directory, tmp_path):
    name = MARKUP_INJECTION_TEXT.replace("/", "") + ".png"
    write_noise_image(directory / name, 30)
    run_search("--html", tmp_path / "page.html", query=MARKUP_INJECTION_TEXT)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert (tags.count("img"), tags.count("script")) == (13, 0)
    assert MARKUP_INJECTION_TEXT in texts and any(text.endswith(name) for text in texts)
    assert "--overwrite" in run_cli_expecting_error("search", directory, "x", "--html", tmp_path / "page.html")


def test_invalid_search_arguments_raise_usage_error(directory, map_checkpoint, finetuned_map_runs, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no readable image" in run_cli_expecting_error("search", tmp_path / "empty", "x", "--model", map_checkpoint)
    assert "cannot read typo.jpg" in run_cli_expecting_error("search", directory, "typo.jpg", "--model", map_checkpoint)
    assert "cannot search" in run_cli_expecting_error("search", directory, "x", "--model", finetuned_map_runs["vqa"][0])


@pytest.mark.parametrize("size", [1, 50, 5000])
@pytest.mark.parametrize("source", default_model.CALIBRATION_FILE_NAMES)
def test_siglip_calibration_separates_match_from_no_match(source, size):
    """SigLIP's logit is near 0 for an image that a text describes, and below -10 for one that it does not."""
    fits, unrelated = default_model.load_default_calibration(source)["text_queries"], torch.randn(1, size) - 18
    assert calibrate_logits(unrelated, None, fits).presence < image_index.MIN_PRESENCE
    assert calibrate_logits(unrelated.index_fill(1, torch.tensor(0), 2.0), None, fits).confidence > 0.9


def test_earlier_default_model_keeps_its_checkpoint_index_and_calibration(run_search, directory, tmp_path, monkeypatch):
    """Tiny checkpoints stand for the two conversions, in the directories that the releases use."""
    monkeypatch.setattr(default_model, "MODELS_DIRECTORY", tmp_path)
    for name in ("siglip-base-patch16-224", "siglip2-base-patch16-224"):
        shutil.copytree(STORED / "map-format-1", tmp_path / name)
    stored_hits, _ = run_search()
    hits, encoded_count = run_search(model="google/siglip-base-patch16-224")
    assert ([hit["score"] for hit in hits], encoded_count) == ([hit["score"] for hit in stored_hits], 0)
    assert run_search(model=tmp_path / "siglip-base-patch16-224")[0] == hits
    earlier, default = (ImageIndex(directory, name).model for name in ("google/siglip-base-patch16-224", None))
    for model, name in ((earlier, "siglip_calibration.json"), (default, "siglip2_calibration.json")):
        assert model.config.calibration == json.loads((ROOT / "mapvl/search" / name).read_text())["calibration"]
    assert default.name_or_path == str(tmp_path / "siglip2-base-patch16-224")


def test_format_1_index_is_found_under_its_file_name_and_opens(directory, run_search):
    """Its one vector is that of `photo.png` under the stored MAP. It must never be written again."""
    vector_store.INDEX_DIR.mkdir()
    for dump in (STORED / "index-format-1").glob("*.sql"):
        with closing(sqlite3.connect(vector_store.INDEX_DIR / f"{dump.stem}.sqlite")) as connection:
            connection.executescript(dump.read_text())
    hits, encoded_count = run_search(model=STORED / "map-format-1", root=STORED / "index-format-1", query="a b")
    assert (len(hits), encoded_count) == (1, 0)
    assert hits[0]["score"] == pytest.approx(json.loads((STORED / "index-format-1/score.json").read_text()), abs=1e-3)


def test_image_index_returns_the_hits_that_the_command_prints(run_search, directory):
    expected, _ = run_search()
    model, processor = load_checkpoint(str(STORED / "map-format-1"))
    assert ImageIndex(directory, STORED / "map-format-1").search("a red circle") == expected[:10]
    index = ImageIndex(directory, model.train(), processor)
    assert index.update() == 0  # A loaded model shares the index of its checkpoint.
    assert index.search("a red circle", top_k=99) == expected
    assert index.model.training
    path = Path(expected[5]["path"])
    for query in (path, str(path), path.read_bytes(), Image.open(path)):
        assert index.search(query, top_k=1)[0]["path"] == str(path)


def test_repeated_search_does_not_open_the_store_and_finds_changed_files(directory, monkeypatch):
    index = ImageIndex(directory, STORED / "map-format-1")
    expected = index.search("a b", top_k=99)
    with monkeypatch.context() as patch:
        patch.delattr(image_index, "VectorStore")
        patch.delattr(vector_store, "get_index_file_name")
        assert index.search("a b", top_k=99) == expected
    (directory / "2.PNG").unlink()
    write_noise_image(directory / "new.png", 20)
    assert get_names(index.search("a b", top_k=99)) == get_names(expected) - {"2.PNG"} | {"new.png"}


def test_slow_scan_is_repeated_only_by_update_or_after_its_interval(directory, monkeypatch):
    monkeypatch.setattr(image_index, "SLOW_SCAN_SECONDS", -1)
    index = ImageIndex(directory, STORED / "map-format-1")
    index.search("a b")
    write_noise_image(directory / "new.png", 20)
    assert len(index.search("a b", top_k=99)) == 12
    monkeypatch.setattr(image_index, "SLOW_SCAN_INTERVAL_SECONDS", 0)
    assert index.update() == 1
    write_noise_image(directory / "newer.png", 21)
    assert len(index.search("a b", top_k=99)) == 14


def test_search_after_training_step_uses_vectors_of_the_new_weights(directory):
    model, processor = load_checkpoint(str(STORED / "map-format-1"), base_only=True)
    index = ImageIndex(directory, model, processor)
    inputs = processor([index.search("a b")[0]["path"]], "a b", return_tensors="pt")
    model(**inputs).logits_per_text.sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    (hit,) = index.search("a b", top_k=1)
    expected_score = model(**processor([hit["path"]], "a b", return_tensors="pt")).logits_per_text.item()
    assert hit["score"] == pytest.approx(expected_score, abs=1e-3)


def test_each_precision_and_image_setting_has_its_own_index_file():
    model = MapModel(make_tiny_map_config(intermediate_size=256))
    processor = MapImageProcessor(32)
    names = [vector_store.get_index_file_name(model.with_precision(p), processor) for p in ("int8", "bf16", "fp32")]
    for settings in ({"do_normalize": False}, {"rescale_factor": 1.0}, {"size": 40, "crop_size": 32}, {"resample": 2}):
        names.append(vector_store.get_index_file_name(model, processor.with_settings(**settings)))
    assert len(set(names)) == 7


def test_invalid_image_index_arguments_raise_usage_error(directory):
    model, processor = load_checkpoint(str(STORED / "map-format-1"))
    with pytest.raises(UsageError, match="needs its processor"):
        ImageIndex(directory, model)
    with pytest.raises(UsageError, match="with_precision"):
        ImageIndex(directory, model, processor, precision="int8")
    with pytest.raises(UsageError, match="typo is not a directory"):
        ImageIndex(directory / "typo")
    with pytest.raises(UsageError, match="top_k must be at least 1"):
        ImageIndex(directory, model, processor).search("a b", top_k=0)
