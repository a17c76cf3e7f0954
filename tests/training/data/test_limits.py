"""Size limits of images, videos and texts, and image paths outside the dataset."""

import struct
import zlib

import av
import datasets
import pytest

from mapvl.processing import ImageError, MapImageProcessor, MapProcessor, VideoError, read_image, read_video
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.readers.table import ReadingOptions
from mapvl.training.initialization.tokenizers import build_tokenizer
from mapvl.training.utils.errors import UsageError
from tests.helpers import write_noise_image


def resolve_image(image_path, directory, options=None):
    (directory / "t.csv").write_text(f"image,caption\n{image_path},x\n")
    return read_dataset(str(directory), ExampleSchema.CAPTION, options)["train"][0].media_file


@pytest.mark.parametrize("image_path", ["../secret.png", "..\\secret.png", "images/../../secret.png", "../data2/a.png"])
def test_relative_path_outside_dataset_raises(tmp_path, image_path):
    for name in ("secret.png", "data/images/a.png", "data2/a.png"):
        write_noise_image(tmp_path / name, 0)
    with pytest.raises(UsageError, match=r"t\.csv, line 2: .* is outside"):
        resolve_image(image_path, tmp_path / "data")


def test_symlink_is_followed_but_its_target_parent_is_unreachable(tmp_path):
    linked = write_noise_image(tmp_path / "store/images/a.png", 0)
    write_noise_image(tmp_path / "store/secret.png", 1)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/images").symlink_to(linked.parent)
    assert resolve_image("images/a.png", tmp_path / "data").read_bytes() == linked.read_bytes()
    assert resolve_image("../images/a.png", tmp_path / "data", ReadingOptions(image_dir=linked.parent)).read == linked
    with pytest.raises(ImageError, match="No such file"):
        resolve_image("images/../secret.png", tmp_path / "data").read_bytes()


def test_absolute_path_in_hub_dataset_does_not_resolve_to_local_file(tmp_path, monkeypatch):
    rows = datasets.Dataset.from_dict({"image": [str(write_noise_image(tmp_path / "secret.png", 0))], "caption": ["x"]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": rows})
    (tmp_path / "images").mkdir()
    splits = read_dataset("org/name", ExampleSchema.CAPTION, ReadingOptions(image_dir=tmp_path / "images"))
    with pytest.raises(ImageError, match="No such file"):
        splits["train"][0].media_file.read_bytes()


@pytest.mark.parametrize(
    "image_path", ["C:\\Users\\me\\Dogs\\1.PNG", "\\\\nas\\share\\dogs\\1.png", "/home/me/dogs/1.png"]
)
def test_foreign_absolute_path_resolves_by_trailing_components(tmp_path, image_path):
    dog, _ = write_noise_image(tmp_path / "dogs/1.png", 0), write_noise_image(tmp_path / "cats/1.png", 1)
    assert resolve_image(image_path, tmp_path).read == dog
    with pytest.raises(UsageError, match="could be any of"):
        resolve_image("D:\\1.png", tmp_path)


def test_image_header_over_pixel_limit_raises(tmp_path):
    file = bytearray(write_noise_image(tmp_path / "a.png", 0).read_bytes())
    file[16:24] = struct.pack(">II", 13_400, 13_400)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(ImageError, match=r"huge\.png: .*179560000 pixels.*limit"):
        read_image(bytes(file), "huge.png")


@pytest.mark.parametrize(("side", "seconds", "message"), [(8200, 1, "8200 x 8200 pixels"), (16, 90_000, "25 hours")])
def test_video_over_size_or_duration_limit_raises(tmp_path, side, seconds, message):
    with av.open(tmp_path / "huge.mkv", "w") as container:
        stream = container.add_stream("mjpeg", rate=1, width=side, height=side, pix_fmt="yuvj420p")
        for timestamp in (0, seconds):
            (frame := av.VideoFrame(side, side, "yuvj420p")).pts = timestamp
            container.mux(stream.encode(frame))
    with pytest.raises(VideoError, match=f"huge.mkv: .*{message}"):
        next(read_video(tmp_path / "huge.mkv", 2))


def test_text_is_truncated_within_limit_and_raises_over_it(tmp_path):
    processor, text = MapProcessor(MapImageProcessor(), build_tokenizer([])), "red " * 250_000
    assert len(processor(text=text)["input_ids"][0]) == 50
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        processor(text=text + "x")
    (tmp_path / "t.csv").write_text(f"image,caption\na.png,{text}cross\n")
    with pytest.raises(UsageError, match="line 2: a text has 1,000,005"):
        read_dataset(str(tmp_path), ExampleSchema.CAPTION)
    (tmp_path / "t.csv").write_text("image,caption\na.png,\n")
    with pytest.raises(UsageError, match=r"every caption in .* is empty"):
        read_dataset(str(tmp_path), ExampleSchema.CAPTION)
