"""The stored vectors of a search index. Each model and each setting that changes them has an SQLite file of its own."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub.constants import HF_HOME
from torch import Tensor
from tqdm import tqdm

from mapvl.modeling import RetrievalModel
from mapvl.modeling.precision import Int8Linear
from mapvl.processing import ImageError, MapImageProcessor
from mapvl.processing.prefetching import prefetch_batches
from mapvl.search.scanning import ScanResult
from mapvl.training.data.examples import MediaFile
from mapvl.training.utils.sqlite_store import SqliteStore, StoreFormat

INDEX_DIR = Path(HF_HOME, "mapvl", "indexes")
INDEX_FORMAT = StoreFormat(
    "search index",
    """
    CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, state TEXT, digest TEXT) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS vectors (digest TEXT PRIMARY KEY, vector BLOB);
    """,
    version=1,
)
CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 8, 64
COMMIT_INTERVAL_SECONDS = 2  # A commit rewrites index pages, so one per batch slows down as the index grows.
PATH_RANGE = "path >= ? AND path < ?"

# The fields that format 1 hashes into a file's name, in its order. A model type that lacks one contributes `None`.
HASHED_CONFIG_FIELDS = ("image_grid", "image_mean_share", "normalize_means", "pde_variant")
HASHED_TOWER_FIELDS = ("num_attention_heads", "hidden_act", "layer_norm_eps")


@dataclass(frozen=True)
class IndexContents:
    """The readable images of a directory.

    Attributes:
        vectors: (images, size), in the order of `paths` and on the model's device.
        encoded_count: how many of them were not stored before.
        read_errors: a message for each file or directory that was skipped.
    """

    paths: list[Path]
    vectors: Tensor
    encoded_count: int
    read_errors: list[str]


class VectorStore(SqliteStore):
    """Maps each file's path and state to the digest of its content, and each digest to a vector."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, INDEX_FORMAT)

    def update_directory(
        self, directory: Path, scan: ScanResult, model: RetrievalModel, image_processor: MapImageProcessor
    ) -> IndexContents:
        """Returns the vectors of the files in `scan`, after adding those that are new.

        A file whose size and timestamps are unchanged is not read, and known content is not encoded again. Nothing is
        deleted, because a missing file may be on an unmounted drive.
        """
        path_range, states, errors, encoded_count = get_path_range(directory), scan.states, list(scan.errors), 0
        while True:  # Repeats after adding files, and again if a concurrent prune deleted one of their vectors.
            keys, buffer = self.read_vectors(path_range, states)
            if len(keys) == len(states):
                break
            missing_states = {key: states[key] for key in sorted(states.keys() - set(keys))}
            added_count, failures = self.add_files(missing_states, model, image_processor)
            encoded_count += added_count
            errors += failures.values()
            states = {key: state for key, state in states.items() if key not in failures}
        vectors = torch.from_numpy(np.frombuffer(buffer, np.float32).reshape(len(keys), -1 if keys else 0))
        paths = [directory / os.fsdecode(key.removeprefix(path_range[0])) for key in keys]
        return IndexContents(paths, vectors.to(model.device), encoded_count, errors)

    def read_vectors(
        self, path_range: tuple[bytes, bytes], states: Mapping[bytes, str]
    ) -> tuple[list[bytes], bytearray]:
        """Returns the sorted paths that are stored with their current state, and their concatenated vectors."""
        keys, buffer = [], bytearray()
        query = f"SELECT path, state, vector FROM files JOIN vectors USING (digest) WHERE {PATH_RANGE} ORDER BY path"
        with self.transaction() as connection:
            for key, state, vector in connection.execute(query, path_range):
                if states.get(key) == state:
                    keys.append(key)
                    buffer += vector
        return keys, buffer

    def add_files(
        self, states: Mapping[bytes, str], model: RetrievalModel, image_processor: MapImageProcessor
    ) -> tuple[int, dict[bytes, str]]:
        """Stores the files `states`. Returns the number of encoded images, and the error of each unreadable path."""
        with self.transaction() as connection:
            stored_digests = {digest for (digest,) in connection.execute("SELECT digest FROM vectors")}
        encoded_count, failures = 0, {}
        vector_rows: list[tuple[str, bytes]] = []
        file_rows: list[tuple[bytes, str, str]] = []

        def read_file(key: bytes) -> tuple[bytes, str, np.ndarray | None] | None:
            """Returns the path, the digest and, if the digest is new, the resized image."""
            path = Path(os.fsdecode(key))
            try:
                digest = MediaFile(str(path), path).digest
                return key, digest, None if digest in stored_digests else image_processor.load_and_resize(path)
            except ImageError as error:
                failures[key] = str(error)
                return None

        def commit_rows() -> None:
            with self.transaction() as connection:
                connection.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", vector_rows)
                connection.executemany("REPLACE INTO files VALUES (?, ?, ?)", file_rows)
            vector_rows.clear()
            file_rows.clear()

        batch_size = CPU_BATCH_SIZE if model.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
        commit_time = time.monotonic()
        with (
            tqdm(total=len(states), desc="Indexing", unit=" images", delay=1, leave=False) as progress,
            ExitStack() as stack,
        ):
            stack.callback(commit_rows)  # An interrupted search keeps what it has encoded.
            for batch in prefetch_batches(read_file, states, batch_size):
                files = [item for item in batch if item]
                new_images = {
                    digest: image for _, digest, image in files if image is not None and digest not in stored_digests
                }
                if new_images:
                    vectors = encode_images(model, image_processor, list(new_images.values())).numpy(force=True)
                    vector_rows.extend(zip(new_images, map(np.ndarray.tobytes, vectors), strict=True))
                file_rows.extend((key, states[key], digest) for key, digest, _ in files)
                if time.monotonic() - commit_time > COMMIT_INTERVAL_SECONDS:
                    commit_rows()
                    commit_time = time.monotonic()
                stored_digests.update(new_images)
                encoded_count += len(new_images)
                progress.update(len(batch))
        return encoded_count, dict(sorted(failures.items()))

    def prune_directory(self, directory: Path, scan: ScanResult) -> int:
        """Deletes the paths below `directory` that are not in `scan`, then the unused vectors. Returns their count."""
        with self.transaction() as connection:
            rows = connection.execute(f"SELECT path FROM files WHERE {PATH_RANGE}", get_path_range(directory))
            connection.executemany("DELETE FROM files WHERE path = ?", [r for r in rows if r[0] not in scan.states])
            return connection.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM files)").rowcount


def get_path_range(directory: Path) -> tuple[bytes, bytes]:
    """Returns the parameters of `PATH_RANGE` that select the paths below `directory`."""
    prefix = os.fsencode(os.path.join(directory.resolve(), ""))
    return prefix, prefix[:-1] + bytes([prefix[-1] + 1])


@torch.no_grad()
def encode_images(
    model: RetrievalModel, image_processor: MapImageProcessor, resized_images: Sequence[np.ndarray]
) -> Tensor:
    """Returns the fp32 embeddings (images, size)."""
    pixel_values = image_processor.normalize_pixels(image_processor.stack_pixels(resized_images).to(model.device))
    return model.get_image_features(pixel_values).pooler_output.float()


def get_index_file_name(model: RetrievalModel, image_processor: MapImageProcessor) -> str:
    """Hashes the values that the vectors depend on. No weight name and no library version is among them."""
    digests = sorted(
        hashlib.sha256(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()
        for weight in list_image_weights(model)
    )
    settings = [
        *(getattr(model.config, name, None) for name in HASHED_CONFIG_FIELDS),
        *(getattr(model.config.vision_config, name, None) for name in HASHED_TOWER_FIELDS),
        *list_image_settings(image_processor),
    ]
    description = json.dumps([digests, settings, get_precision(model)])
    return f"{hashlib.sha256(description.encode()).hexdigest()[:32]}.sqlite"


def list_image_weights(model: RetrievalModel) -> list[Tensor]:
    """Returns the parameters and the stored buffers that an image's vector depends on."""
    modules = model.get_image_index_modules()
    return [weight for module in modules for weight in module.state_dict(keep_vars=True).values()]


def list_image_settings(processor: MapImageProcessor) -> list[object]:
    """Returns format 1's settings, followed by the other settings only if they differ from what it implied."""
    settings: list[object] = [processor.image_size, processor.do_center_crop, processor.image_mean, processor.image_std]
    settings += [processor.resample, processor.floor_crop_offset, processor.reduced_jpeg]
    implied_processor = MapImageProcessor(processor.image_size, do_center_crop=processor.do_center_crop)
    other_settings, implied_settings = (
        [item.size, item.crop_size, item.do_resize, item.do_rescale, item.rescale_factor, item.do_normalize]
        for item in (processor, implied_processor)
    )
    return settings if other_settings == implied_settings else settings + other_settings


def get_precision(model: RetrievalModel) -> str:
    """Returns the argument of `with_precision` that `model` is in."""
    # A model that was loaded from a checkpoint's code has its own `Int8Linear` class.
    if any(type(module).__name__ == Int8Linear.__name__ for module in model.modules()):
        return "int8"
    return "bf16" if model.dtype == torch.bfloat16 else "fp32"
