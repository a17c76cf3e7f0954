"""`ImageIndex`: search of the images in a directory, by text or by image."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mapvl.modeling import MapvlPreTrainedModel, RetrievalModel
from mapvl.processing import MapProcessor
from mapvl.processing.image_reading import IMAGE_SUFFIXES
from mapvl.search import default_model, vector_store
from mapvl.search.scanning import ScanResult, scan_directory
from mapvl.search.vector_store import IndexContents, VectorStore
from mapvl.terminal import escape_control_characters
from mapvl.training.data.batch_encoder import evaluation_mode
from mapvl.training.data.readers.dataset_directory import UNSUPPORTED_SUFFIXES
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.utils.errors import UsageError
from mapvl.training.utils.inference_options import InferenceOptions

logger = logging.getLogger("mapvl")

Query = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor

# The calibration assumes that 99 % of queries have a match. Below this `presence`, the scores are about ten times as
# likely without a match as with one.
MIN_PRESENCE = 0.9
NO_MATCH_NOTICE = "Nothing matches well; these are only the nearest."
# A scan that takes longer than this is not repeated for each search, but only after the interval.
SLOW_SCAN_SECONDS, SLOW_SCAN_INTERVAL_SECONDS = 0.2, 60


class SearchHit(TypedDict):
    """One result. `score` is the model's logit, and `confidence` the probability that the query describes it."""

    path: str
    score: float
    confidence: float | None


class SearchResult(NamedTuple):
    """The `hits`, best first. `has_match` is false if the calibration indicates that no image matches the query."""

    hits: list[SearchHit]
    has_match: bool


class ImageIndex:
    """Searches the images below a directory.

    The vectors are stored on disk, so each image is encoded once, and they stay in memory between searches. A search
    first scans the directory for changes. If that takes over 0.2 s, as it does for tens of thousands of files, searches
    repeat it at most once a minute; `update` always scans.

    Args:
        directory: its subdirectories are searched too.
        model: a MAP or a UniVL that is trained for retrieval, as a checkpoint's name or a loaded model. A loaded model
            is used on its device and at its precision. The default is SigLIP 2, which is downloaded on first use.
            `google/siglip-base-patch16-224` selects the first SigLIP.
        processor: required with a loaded model.
        exclude: paths of files and directories to skip, or names and glob patterns that match at any depth.
        precision: `fp32` (the default), `bf16` or `int8`, for a model that is given by name.
        reduced_jpeg: decode a large JPEG at a fraction of its size.
        cache_dir: where the vectors are stored. The default is `$HF_HOME/mapvl/indexes`.

    Example:
        >>> index = ImageIndex("photos")
        >>> index.search("a dog on a beach", top_k=1)
        [{'path': 'photos/beach.jpg', 'score': 1.92, 'confidence': 0.97}]
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: str | os.PathLike[str] | MapvlPreTrainedModel | None = None,
        processor: MapProcessor | None = None,
        *,
        exclude: Sequence[str | os.PathLike[str]] = (),
        precision: str | None = None,
        reduced_jpeg: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.directory = Path(directory).expanduser()
        self.exclude = [os.fspath(pattern) for pattern in ([exclude] if isinstance(exclude, str) else exclude)]
        if not self.directory.is_dir():
            raise UsageError(f"{self.directory} is not a directory")
        if not all(Path(pattern).parts for pattern in self.exclude):
            raise UsageError("--exclude needs a name, a path or a glob pattern, not an empty string or '.'")
        self.model, self.processor = resolve_search_model(model, processor, precision)
        self.image_processor = self.processor.image_processor.with_settings(reduced_jpeg=reduced_jpeg or None)
        self.cache_dir = Path(cache_dir or vector_store.INDEX_DIR).expanduser()
        self._scan: ScanResult | None = None
        self._select_store()
        self._next_scan_time = 0.0
        self._contents = IndexContents([], torch.empty(0), 0, [])

    def _select_store(self) -> None:
        """Selects the file for the model's current weights, from which the next update reads all vectors."""
        self._store_path = self.cache_dir / vector_store.get_index_file_name(self.model, self.image_processor)
        self._weight_summary: list[float] = summarize_weights(self.model)
        self._scan = None

    def search(self, query: Query, top_k: int = 10) -> list[SearchHit]:
        """Finds the images that a text describes, or that resemble an image.

        Args:
            query: a text, or an image as a path, bytes, a PIL image or an array. A string that ends in an image
                file's suffix is a path.
            top_k: the number of results.

        Returns:
            A dict for each image, best first, with its `path`, `score` and `confidence`. The confidence is `None` for
            an image query and for a model without a calibration.
        """
        return self.rank_images(query, top_k).hits

    def rank_images(self, query: Query, top_k: int = 10) -> SearchResult:
        """Returns the results of `search`, and whether any of them is likely to match."""
        if top_k < 1:
            raise UsageError(f"top_k must be at least 1, not {top_k}")
        query = parse_query(query)
        with evaluation_mode(self.model):
            query_embeds = self.encode_query(query)
            if time.monotonic() >= self._next_scan_time or self._weight_summary != summarize_weights(self.model):
                self.update()
            if not self._contents.paths:
                raise UsageError(f"{self.directory} holds no readable image")
            result = rank_vectors(self.model, self._contents, query_embeds, top_k, isinstance(query, str))
        if not result.has_match:
            logger.warning(NO_MATCH_NOTICE)
        return result

    def encode_query(self, query: Query) -> Tensor:
        """Returns the embedding (1, size) of a text, which is any `str`, or of an image."""
        if isinstance(query, str):
            inputs = self.processor(text=query, return_tensors="pt").to(self.model.device)
            return self.model.get_text_features(**inputs).pooler_output
        resized_image = self.image_processor.load_and_resize(query)
        return vector_store.encode_images(self.model, self.image_processor, [resized_image])

    def update(self) -> int:
        """Scans the directory and encodes the images that are new. Returns how many were encoded."""
        if summarize_weights(self.model) != self._weight_summary:
            self._select_store()
        start_time = time.monotonic()
        scan = scan_directory(self.directory.resolve(), self.exclude)
        is_slow, encoded_count = time.monotonic() - start_time > SLOW_SCAN_SECONDS, 0
        if scan != self._scan:
            with evaluation_mode(self.model), VectorStore(self._store_path) as store:
                self._contents = store.update_directory(self.directory, scan, self.model, self.image_processor)
            self._scan, encoded_count = scan, self._contents.encoded_count
            log_update(scan, self._contents)
        self._next_scan_time = time.monotonic() + (SLOW_SCAN_INTERVAL_SECONDS if is_slow else 0)
        return encoded_count

    def get_vectors(self) -> Tensor:
        """Returns the embeddings (images, size) of the directory's readable images, in the order of their paths."""
        self.update()
        return self._contents.vectors

    def prune(self) -> int:
        """Deletes the stored vectors of the directory's missing and excluded files. Returns their count."""
        self.update()  # A file that was moved keeps its vector.
        assert self._scan is not None
        with VectorStore(self._store_path) as store:
            return store.prune_directory(self.directory, self._scan)


def parse_query(query: Query) -> Query:
    """Returns a valid text as a `str`, and an image as any other type."""
    if isinstance(query, os.PathLike):
        return Path(os.path.expanduser(query))
    if not isinstance(query, str):
        return query
    if not query.strip():
        raise UsageError("the query is empty")
    is_path = query.lower().endswith((*IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIXES))
    try:
        query.encode(errors="surrogateescape" if is_path else "strict")  # A path may hold any bytes.
    except UnicodeEncodeError:
        raise UsageError(f"the query {query!a} is not valid UTF-8") from None
    return Path(os.path.expanduser(query)) if is_path else query


def resolve_search_model(
    model: str | os.PathLike[str] | MapvlPreTrainedModel | None, processor: MapProcessor | None, precision: str | None
) -> tuple[RetrievalModel, MapProcessor]:
    """Returns the base model and the processor for `ImageIndex`'s arguments."""
    if isinstance(model, torch.nn.Module):
        if processor is None:
            raise UsageError("a loaded model needs its processor; pass processor=")
        if precision is not None:
            raise UsageError(f"precision={precision!r} is for a checkpoint's name; call model.with_precision instead")
        name = type(model).__name__
    else:
        name = default_model.SOURCE if model is None else os.fspath(model)
        source = default_model.find_built_in_source(name)
        model, stored_processor = (
            default_model.load_default_model(source) if source else load_checkpoint(name, base_only=True)
        )
        model, processor = InferenceOptions(precision or "fp32").apply(model, processor or stored_processor)
    # Neither a class that was loaded from a checkpoint's code nor a PEFT wrapper is an instance of `RetrievalModel`.
    base_model = next((module for module in model.modules() if hasattr(type(module), "get_image_index_modules")), None)
    if base_model is None or not model.is_trained("contrastive"):
        raise UsageError(f"{name} cannot search; it must be a MAP or a UniVL whose contrastive component is trained")
    return cast(RetrievalModel, base_model), processor


def summarize_weights(model: RetrievalModel) -> list[float]:
    """Returns values that change when an image weight is replaced or updated, at a fraction of the cost of a hash."""
    weights = vector_store.list_image_weights(model)
    versions = [0 if weight.is_inference() else weight._version for weight in weights]
    # A fused optimizer does not increment the versions.
    leading_values = torch.cat([weight.detach().flatten()[:4].float() for weight in weights]).tolist()
    return [*(weight.data_ptr() for weight in weights), *versions, *leading_values]


def log_update(scan: ScanResult, contents: IndexContents) -> None:
    for pattern in sorted(scan.unused_patterns):
        logger.warning(f"--exclude {escape_control_characters(pattern)} matched nothing")
    for read_error in contents.read_errors:
        logger.warning(f"skipped: {escape_control_characters(read_error)}")
    logger.info(f"indexed {len(contents.paths)} images, of which {contents.encoded_count} had to be encoded")


@torch.no_grad()
def rank_vectors(
    model: RetrievalModel, contents: IndexContents, query_embeds: Tensor, top_k: int, is_text_query: bool = True
) -> SearchResult:
    """Returns the `top_k` best of `contents`. No calibration covers the similarity of two images."""
    output = model.retrieve(contents.vectors, query_embeds)
    scores, indices = output.logits[0].topk(min(top_k, len(contents.paths)))
    confidences, has_match = [None] * len(indices), True
    if is_text_query and output.confidences is not None and output.presence is not None:
        confidences, has_match = output.confidences[0, indices].tolist(), bool(output.presence >= MIN_PRESENCE)
    hits = [
        SearchHit(path=str(contents.paths[index]), score=score, confidence=confidence)
        for index, score, confidence in zip(indices.tolist(), scores.tolist(), confidences, strict=True)
    ]
    return SearchResult(hits, has_match)
