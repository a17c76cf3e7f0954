"""Converts images and texts to model inputs: pixels and token ids, or the states that a tower computed from them."""

import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub.constants import HF_HOME
from torch import Tensor
from tqdm import tqdm

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import ImageError, MapProcessor
from mapvl.processing.prefetching import prefetch_batches
from mapvl.training.data.augmentation import augment_pixels
from mapvl.training.data.examples import Example, MediaFile, get_unique_media
from mapvl.training.data.feature_cache import FeatureCache, compute_fingerprint
from mapvl.training.utils.process_group import ProcessGroup

Batch = dict[str, Any]

DEFAULT_CACHE_DIR = Path(HF_HOME, "mapvl", "features")
TOWERS = ("image_tower", "text_tower")
# The batch sizes of a tower on a CPU. On an accelerator they are multiplied by ACCELERATOR_BATCH_FACTOR.
IMAGES_PER_BATCH, VIDEOS_PER_BATCH, TEXTS_PER_BATCH = 8, 1, 128
ACCELERATOR_BATCH_FACTOR = 8
MAX_CACHED_TEXTS = 50_000
MAX_CACHED_PIXEL_BYTES = 250_000_000
STATIC_LENGTH_COUNT, STATIC_LENGTH_MULTIPLE = 4, 8
TOKENIZER_LOCK = threading.Lock()  # The prefetching thread tokenizes while the main thread does.
if hasattr(os, "register_at_fork"):  # A dataloader worker must not inherit the lock while another thread holds it.
    os.register_at_fork(
        before=TOKENIZER_LOCK.acquire, after_in_parent=TOKENIZER_LOCK.release, after_in_child=TOKENIZER_LOCK.release
    )


def show_progress[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    """Iterates over `items`, and shows a progress bar after two seconds."""
    return tqdm(items, desc=description, leave=False, delay=2, mininterval=1)


def iterate_batches[Item](items: Sequence[Item], size: int, description: str) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in show_progress(range(0, len(items), size), description))


def scale_batch_size(cpu_batch_size: int, device: torch.device) -> int:
    return cpu_batch_size if device.type == "cpu" else cpu_batch_size * ACCELERATOR_BATCH_FACTOR


@contextmanager
def evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    """Turns off dropout and gradients, and then restores the mode of each submodule."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


@dataclass(frozen=True)
class BatchEncoder:
    """Builds the image and text inputs of a batch, on the CPU. Pixels are uint8 until `move_to_device`.

    Attributes:
        augment: whether images that come with a random generator are augmented.
        fast_resize: whether to use the image processor's faster resizing, which changes pixels slightly.
        process_group: the processes that feature caching and evaluation are split across.
        image_feature_cache, text_feature_cache: if set, inputs hold that tower's states.
    """

    processor: MapProcessor
    augment: bool = False
    fast_resize: bool = False
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    image_feature_cache: FeatureCache | None = None
    text_feature_cache: FeatureCache | None = None
    token_cache: dict[str, np.ndarray] = field(default_factory=dict)
    pixel_cache: dict[tuple[MediaFile, bool], np.ndarray] | None = None

    def move_to_device(self, batch: Batch, device: torch.device) -> Batch:
        """Copies the tensors of a nested `batch` to `device` without blocking, and normalizes its pixels there."""
        image_processor, moved = self.processor.image_processor, dict(batch)
        for name, value in batch.items():
            if isinstance(value, dict):
                moved[name] = self.move_to_device(value, device)
            elif isinstance(value, Tensor):
                moved[name] = value.to(device, non_blocking=device.type == "cuda")
                if name == image_processor.pixel_input_name and value.dtype == torch.uint8:
                    moved[name] = image_processor.normalize_pixels(moved[name])
        return moved

    # Images and videos

    @property
    def takes_video(self) -> bool:
        return bool(self.processor.image_processor.pixel_input_name == "pixel_values_videos")

    @property
    def applies_augmentation(self) -> bool:
        return self.augment and self.image_feature_cache is None

    def get_image_inputs(self, media_files: Sequence[MediaFile], rngs: Sequence[np.random.Generator] = ()) -> Batch:
        """Returns the pixels or the cached states of `media_files`. `rngs` has a generator for augmenting each."""
        if self.image_feature_cache is not None:
            try:
                states = self.image_feature_cache.read_states([get_image_key(file) for file in media_files])
            except KeyError as error:  # Caching skipped an unreadable file. Reading it raises the `ImageError`.
                self.load_resized_pixels(next(file for file in media_files if get_image_key(file) in error.args))
                raise
            return {"video_states" if self.takes_video else "image_states": states}
        if self.augment and rngs:
            return self.stack_pixels([self.load_resized_pixels(*pair) for pair in zip(media_files, rngs, strict=True)])
        pixels = {} if self.pixel_cache is None else self.pixel_cache
        for media_file in media_files:
            if (media_file, self.fast_resize) not in pixels:
                pixels[media_file, self.fast_resize] = self.load_resized_pixels(media_file)
        return self.stack_pixels([pixels[media_file, self.fast_resize] for media_file in media_files])

    def load_resized_pixels(self, media_file: MediaFile, rng: np.random.Generator | None = None) -> np.ndarray:
        """Returns an image or a video's frames in uint8, at the model's size, and augmented if `rng` is given."""
        load = partial(self.processor.image_processor.load_and_resize, name=media_file.name, fast=self.fast_resize)
        if self.takes_video:
            return load(media_file.get_source(), crop_position=0.5 if rng is None else rng.random())
        pixels = load(media_file.read_bytes())
        return pixels if rng is None else augment_pixels(pixels, rng)

    def stack_pixels(self, arrays: Sequence[np.ndarray]) -> Batch:
        image_processor = self.processor.image_processor
        return {image_processor.pixel_input_name: image_processor.stack_pixels(arrays)}

    def get_read_error(self, media_file: MediaFile) -> str | None:
        """Returns the error message if `media_file` is unreadable."""
        try:
            self.get_image_inputs([media_file])
        except ImageError as error:
            return str(error)
        return None

    def with_pixel_cache(self, media_count: int) -> BatchEncoder:
        """Returns an encoder that decodes a file once, if `media_count` of them fit in memory and `augment` is off."""
        image_processor = self.processor.image_processor
        frame_count = media_count * (image_processor.num_frames if self.takes_video else 1)
        fits = frame_count * 3 * image_processor.image_size**2 <= MAX_CACHED_PIXEL_BYTES
        return replace(self, pixel_cache={}) if fits and not self.augment else self

    # Texts

    def tokenize_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the int32 token ids of each text, without padding."""
        with TOKENIZER_LOCK:
            if len(self.token_cache) > MAX_CACHED_TEXTS:
                self.token_cache.clear()
            if new_texts := [text for text in dict.fromkeys(texts) if text not in self.token_cache]:
                rows = self.processor(text=new_texts, padding=False)["input_ids"]
                self.token_cache.update(zip(new_texts, (np.array(row, np.int32) for row in rows), strict=True))
            return [self.token_cache[text] for text in texts]

    def get_text_inputs(self, texts: Sequence[str], static_shapes: bool = False) -> Batch:
        """Returns `texts` padded to the longest, or with `static_shapes` to one of four fixed lengths."""
        rows = self.tokenize_texts(texts)
        lengths = np.array([len(row) for row in rows])
        length = self.get_static_length(int(lengths.max())) if static_shapes else lengths.max()
        input_ids = np.zeros((len(rows), length), dtype=np.int32)
        input_ids[np.arange(length) < lengths[:, None]] = np.concatenate(rows)
        return self.build_text_inputs(input_ids, lengths)

    def get_static_length(self, length: int) -> int:
        """Rounds `length` up to a quarter of `max_text_length`, and that to a multiple of 8."""
        max_length: int = self.processor.max_text_length
        fractions = (max_length * (index + 1) / STATIC_LENGTH_COUNT for index in range(STATIC_LENGTH_COUNT))
        candidates = (STATIC_LENGTH_MULTIPLE * math.ceil(value / STATIC_LENGTH_MULTIPLE) for value in fractions)
        return min(max_length, next(candidate for candidate in candidates if candidate >= length))

    def build_text_inputs(self, input_ids: np.ndarray, lengths: np.ndarray) -> Batch:
        """Returns the inputs for int32 `input_ids` (texts, length), of which each row uses its first `lengths`."""
        mask = np.arange(input_ids.shape[1]) < lengths[:, None]
        padded_ids = np.where(mask, input_ids, self.processor.tokenizer.pad_token_id)
        batch = {"input_ids": torch.from_numpy(padded_ids).long(), "attention_mask": torch.from_numpy(mask).long()}
        if self.text_feature_cache is not None:
            keys = [row[:length].tobytes() for row, length in zip(input_ids, lengths, strict=True)]
            batch["text_states"] = self.text_feature_cache.read_states(keys, input_ids.shape[1])
        return batch

    # Feature caches

    def with_feature_cache(
        self,
        model: MapvlPreTrainedModel,
        examples: Sequence[Example],
        towers: Sequence[str],
        directory: Path,
        bf16: bool = False,
        skip_unreadable: bool = False,
    ) -> BatchEncoder:
        """Returns an encoder that reads the states of `towers` from `directory`, after caching those of `examples`.

        It is collective over `process_group`. `directory` need not be shared between machines.
        """

        def open_cache(name: str, *settings: object) -> FeatureCache:
            tower = get_towers(model)[name]
            fingerprint = compute_fingerprint(tower, tower.settings, *settings, bf16)
            return FeatureCache(directory, fingerprint, tower.settings["hidden_size"], bf16)

        encoder = self
        if "image_tower" in towers:
            image_settings = self.processor.image_processor.to_dict() | {"auto_map": None}
            cache = open_cache("image_tower", image_settings, model.config.image_grid)
            encoder = replace(encoder, image_feature_cache=cache)
            cache_images = partial(encoder.cache_images, model, skip_unreadable=skip_unreadable)
            self.fill_cache_on_all_ranks(cache, cache_images, get_unique_media(examples))
        if "text_tower" in towers:
            encoder = replace(encoder, text_feature_cache=(cache := open_cache("text_tower")))
            texts = list(dict.fromkeys(example.text for example in examples))
            self.fill_cache_on_all_ranks(cache, partial(encoder.cache_texts, model), texts)
        return encoder

    def fill_cache_on_all_ranks[Item](
        self, cache: FeatureCache, cache_items: Callable[[Sequence[Item]], None], items: Sequence[Item]
    ) -> None:
        """Splits `items` across all ranks. What a machine then cannot read is split across that machine's ranks."""
        group = self.process_group
        paths = group.gather_results(lambda: cache.own_store.path)
        local_ranks = [rank for rank, path in enumerate(paths) if path == cache.own_store.path]
        shards = [items[group.rank :: group.size], items[local_ranks.index(group.rank) :: len(local_ranks)]]
        for shard in shards[: min(2, len(set(paths)))]:
            group.gather_results(partial(cache_items, shard))
            group.gather_results(cache.find_stores)

    @contextmanager
    def temporary_feature_cache(self, model: MapvlPreTrainedModel) -> Iterator[BatchEncoder]:
        """Yields an encoder with a cache for each tower, which `cache_images` and `cache_texts` fill.

        A new cache is private to this process. It is on disk, so that memory does not grow with the dataset.
        """
        DEFAULT_CACHE_DIR.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=DEFAULT_CACHE_DIR)))
            caches = {
                name: stack.enter_context(closing(FeatureCache(directory, name, tower.settings["hidden_size"])))
                for name, tower in get_towers(model).items()
            }
            yield replace(
                self,
                image_feature_cache=self.image_feature_cache or caches.get("image_tower"),
                text_feature_cache=self.text_feature_cache or caches.get("text_tower"),
            )

    def cache_images(
        self, model: MapvlPreTrainedModel, media_files: Iterable[MediaFile], skip_unreadable: bool = False
    ) -> None:
        """Adds the states of those `media_files` that the image feature cache lacks, if there is one."""
        if (cache := self.image_feature_cache) is None:
            return
        missing = [file for file in dict.fromkeys(media_files) if get_image_key(file) not in cache]
        encode = model.base_model.encode_video if self.takes_video else model.base_model.encode_image
        batch_size = scale_batch_size(VIDEOS_PER_BATCH if self.takes_video else IMAGES_PER_BATCH, model.device)

        def load_pixels(media_file: MediaFile) -> tuple[bytes, np.ndarray] | None:
            with suppress(ImageError) if skip_unreadable else nullcontext():
                return get_image_key(media_file), self.load_resized_pixels(media_file)
            return None

        with evaluation_mode(model), cache.autocast(model.device):
            for items in prefetch_batches(load_pixels, show_progress(missing, "Encoding images"), batch_size):
                if pixels := dict(filter(None, items)):
                    batch = self.move_to_device(self.stack_pixels(list(pixels.values())), model.device)
                    cache.write_states(list(pixels), encode(**batch).cpu())

    def cache_texts(self, model: MapvlPreTrainedModel, texts: Sequence[str]) -> None:
        """Adds the states of those `texts` that the text feature cache lacks, if there is one."""
        if (cache := self.text_feature_cache) is None:
            return
        text_by_key = {row.tobytes(): text for text, row in zip(texts, self.tokenize_texts(texts), strict=True)}
        missing = sorted((key for key in text_by_key if key not in cache), key=len)
        uncached_encoder = replace(self, text_feature_cache=None)
        with evaluation_mode(model), cache.autocast(model.device):
            for keys in iterate_batches(missing, scale_batch_size(TEXTS_PER_BATCH, model.device), "Encoding texts"):
                batch = uncached_encoder.get_text_inputs([text_by_key[key] for key in keys])
                states = model.base_model.encode_text(**self.move_to_device(batch, model.device)).cpu()
                lengths = batch["attention_mask"].sum(1).tolist()
                cache.write_states(keys, (row[:length] for row, length in zip(states, lengths, strict=True)))


def get_image_key(media_file: MediaFile) -> bytes:
    return media_file.digest.encode()


def get_towers(model: MapvlPreTrainedModel) -> dict[str, Any]:
    """Returns those of `TOWERS` that `model` has, by name."""
    return {name: module for name, module in model.base_model.named_children() if name in TOWERS}
