"""The types that identify a dataset, and a dataset's name in messages."""

import os

lazy import datasets

type DatasetSource = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict

IN_MEMORY_DATASET_NAME = "in-memory dataset"


def get_dataset_name(source: DatasetSource) -> str:
    """Returns a path or Hub id unchanged, and for a `datasets` object the name in its metadata. Names may repeat."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    members = source.values() if isinstance(source, datasets.DatasetDict) else [source]
    names = (member.info.dataset_name for member in members if isinstance(member, datasets.Dataset))
    return next(filter(None, names), IN_MEMORY_DATASET_NAME)
