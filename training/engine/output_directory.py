"""Which files in an output directory mapvl wrote, and the operations that change only those."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.utils import CONFIG_NAME

import mapvl.modeling as modeling
import mapvl.processing as processing
from mapvl.hub_cards.publishing import is_example_file
from mapvl.modeling import CONFIGS
from mapvl.training.utils.errors import UsageError, format_list

logger = logging.getLogger("mapvl")

STAGING_NAME = ".saving"
LOCK_NAME = ".mapvl.lock"
MANIFEST_NAME = ".mapvl-manifest.json"
MARKER_NAME = "unfinished.json"
CARD_NAME = "README.md"
TEMPORARY_NAME = re.compile(rf"{re.escape(STAGING_NAME)}([a-z0-9_]{{8}}|-.+\.json)?")
STEP_DIRECTORY_NAME = re.compile(r"checkpoint-[0-9]+")
# Users edit the card and the code, so the manifest holds the digests of these files.
EDITABLE_SUFFIXES = (".md", ".py")
# A directory does not load without its config, nor resume without its state, so these are added last and removed first.
COMMIT_NAMES = (CONFIG_NAME, TRAINER_STATE_NAME)
# The code that is saved with a checkpoint now. The pattern below also lists that of version 0.1.0.
CODE_FILE_NAMES = [
    path.name for package in (modeling, processing) for path in Path(package.__path__[0]).glob("[!_]*.py")
]
# The files of a checkpoint that has no manifest, such as one from version 0.1.0 or from `save_pretrained`.
CHECKPOINT_FILE_NAME = re.compile(
    "|".join(map(re.escape, CODE_FILE_NAMES))
    + r"""
    | (config|generation_config|processor_config|tokenizer|tokenizer_config|trainer_state)\.json | spiece\.model
    | model(-\d+-of-\d+)?\.safetensors(\.index\.json)? | pytorch_model_fsdp\.bin
    | (optimizer|scheduler|scaler)\.(pt|bin) | rng_state(_\d+)?\.pth
    | (attention_kernel|confidence|decoding|economy|fusion|gaussian|layers|losses|outputs|pairing|pde|precision
      |pretrained|text_stack|tokens|towers|two_towers|video_swin|configuration_(base|map|swinpde|univl)
      |modeling_swinpde|modeling_(map|univl)(_classification|_pretraining|_retrieval)?|image_processing_map
      |image_reading|video_reading|pipelines|prefetching|processing_(map|swinpde|univl|writing))\.py
    """,
    re.VERBOSE,
)


def read_json_object(path: Path) -> dict[str, Any]:
    """Returns an empty dict if `path` is missing or does not hold a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except OSError, ValueError, RecursionError:
        return {}
    return value if isinstance(value, dict) else {}


def write_json_atomically(path: Path, value: Mapping[str, Any]) -> None:
    temporary_path = path.with_name(f"{STAGING_NAME}-{path.name}")
    with temporary_path.open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def read_marker(directory: Path) -> dict[str, Any]:
    """Returns the description of the unfinished run in `directory`, or an empty dict."""
    marker = read_json_object(directory / MARKER_NAME)
    return marker if marker.keys() >= {"task", "data"} else {}


def compute_digest(path: Path) -> str | None:
    is_editable = path.suffix in EDITABLE_SUFFIXES and path.is_file()
    return hashlib.sha256(path.read_bytes()).hexdigest() if is_editable else None


def read_manifest(directory: Path) -> dict[str, str | None]:
    """Maps each entry of `directory` that mapvl wrote to the digest that it had then, if one was recorded."""
    paths = list(directory.iterdir()) if directory.is_dir() else []
    if manifest := read_json_object(directory / MANIFEST_NAME):
        return {path.name: manifest[path.name] for path in paths if path.name in manifest}
    # The built-in Trainer leaves its arguments beside a checkpoint, and mapvl does not.
    if not has_mapvl_config(directory) or (directory / TRAINING_ARGS_NAME).exists():
        return {}
    names = [path.name for path in paths if CHECKPOINT_FILE_NAME.fullmatch(path.name)]
    if (card_path := directory / CARD_NAME).is_file() and b"made with mapvl" in (card := card_path.read_bytes()):
        names += [CARD_NAME, *(path.name for path in paths if is_example_file(path) and path.name.encode() in card)]
    return dict.fromkeys(names)


def has_mapvl_config(directory: Path) -> bool:
    return str(read_json_object(directory / CONFIG_NAME).get("model_type")) in CONFIGS


def list_owned_files(directory: Path) -> set[str]:
    """Returns the names of the entries that mapvl wrote and that the user has not edited since."""
    manifest = read_manifest(directory)
    return {name for name, digest in manifest.items() if digest is None or digest == compute_digest(directory / name)}


def list_step_directories(directory: Path) -> list[Path]:
    """Returns the `checkpoint-N` directories that mapvl wrote, by ascending step."""
    paths = (path for path in directory.glob("checkpoint-*") if STEP_DIRECTORY_NAME.fullmatch(path.name))
    owned_paths = (path for path in paths if not path.is_symlink() and read_manifest(path))
    return sorted(owned_paths, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def check_ownership(directory: Path) -> None:
    """Raises `UsageError` if `directory` is not mapvl's, or if saving there would replace a file of the user."""
    if not directory.is_dir():
        return
    names = {name for name in os.listdir(directory) if not TEMPORARY_NAME.fullmatch(name)} - {LOCK_NAME, MANIFEST_NAME}
    owned_names = {*read_manifest(directory), *(path.name for path in list_step_directories(directory))}
    if read_marker(directory):
        owned_names.add(MARKER_NAME)
    if CONFIG_NAME in owned_names and not has_mapvl_config(directory) and read_json_object(directory / CONFIG_NAME):
        owned_names.clear()  # Another kind of model was saved over mapvl's.
    user_names = sorted(names - owned_names)
    conflicts = [
        name for name in user_names if name in (CARD_NAME, MARKER_NAME) or CHECKPOINT_FILE_NAME.fullmatch(name)
    ]
    if user_names and (conflicts or not owned_names):
        raise UsageError(
            f"--output_dir {directory} holds files that mapvl did not write: "
            f"{format_list(conflicts if owned_names else user_names)}; move them, or choose another --output_dir"
        )


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and locks it against other processes. The operating system unlocks it after a kill."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"--output_dir {directory} is a file")
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError(
            f"another run is writing to {directory}; wait for it, or choose another --output_dir"
        ) from None
    try:
        yield
    finally:
        # Unlinking precedes the release, so it cannot remove the lock file of the next run.
        with suppress(OSError):
            (directory / LOCK_NAME).unlink()
        lock.release()
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Removes what a killed process was staging. The caller must hold the lock."""
    for name in filter(TEMPORARY_NAME.fullmatch, os.listdir(directory)):
        remove_path(directory / name)


def remove_step_directory(directory: Path) -> None:
    """Removes the files that mapvl wrote, and `directory` itself unless it holds others."""
    owned_names = list_owned_files(directory)
    # Without a manifest, the config identifies the other files, so it stays until they are gone.
    for name in sorted(owned_names, key=lambda name: (name != TRAINER_STATE_NAME, name == CONFIG_NAME)):
        remove_path(directory / name)
    (directory / MANIFEST_NAME).unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()


def back_up_path(path: Path) -> None:
    candidates = (path.with_name(f"{path.name}.backup-{number}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    path.rename(backup_path)
    logger.warning(f"renamed {path} to {backup_path.name}, because its content is not what mapvl wrote")


def install_files(staging_directory: Path, directory: Path) -> None:
    """Replaces mapvl's files in `directory` with the staged ones. A user's file of the same name is renamed."""
    manifest = {path.name: compute_digest(path) for path in staging_directory.iterdir()}
    if not os.path.lexists(directory):
        write_json_atomically(staging_directory / MANIFEST_NAME, manifest)
        staging_directory.rename(directory)
        return
    owned_names = list_owned_files(directory)
    for name in manifest.keys() - owned_names:
        if os.path.lexists(directory / name):
            back_up_path(directory / name)
    # The interim manifest lists both sets of files, so a kill leaves none that looks like the user's.
    write_json_atomically(directory / MANIFEST_NAME, dict.fromkeys([*owned_names, *manifest]))
    for name in sorted(owned_names, key=lambda name: name not in COMMIT_NAMES):
        if name in COMMIT_NAMES or name not in manifest or (directory / name).is_dir():
            remove_path(directory / name)
    for name in sorted(manifest, key=lambda name: (name in COMMIT_NAMES, name)):
        (staging_directory / name).replace(directory / name)
    write_json_atomically(directory / MANIFEST_NAME, manifest)


def install_step_directory(staging_directory: Path, directory: Path) -> None:
    """Like `install_files`, but another program's checkpoint of the same step is renamed as a whole."""
    is_foreign_checkpoint = not read_manifest(directory) and any((directory / name).exists() for name in COMMIT_NAMES)
    if is_foreign_checkpoint or directory.is_symlink() or directory.is_file():
        back_up_path(directory)
    install_files(staging_directory, directory)


def remove_old_checkpoints(directory: Path, limit: int | None, kept_checkpoints: list[str | Path | None]) -> None:
    """Removes the oldest checkpoints that mapvl wrote until `limit` remain, but none of the `kept_checkpoints`."""
    if limit is None or limit <= 0:
        return
    paths, kept_names = list_step_directories(directory), {Path(path).name for path in kept_checkpoints if path}
    if any(path.name in kept_names for path in paths):
        for path in [path for path in paths if path.name not in kept_names][: max(0, len(paths) - limit)]:
            remove_step_directory(path)
