"""Records which captions describe which images, so that a true pair is never used as a negative."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from mapvl.training.data.example_arrays import compute_caption_ids, compute_image_ids
from mapvl.training.data.examples import Example

PREFILTER_MASK = 2**18 - 1


class CaptionIndex:
    """The distinct pairs of an image id and a caption id, sorted by image id.

    Args:
        image_ids, caption_ids: one row for each example, as in `ExampleArrays`.
    """

    def __init__(self, image_ids: np.ndarray, caption_ids: np.ndarray) -> None:
        rows, aliases = list_aliases(image_ids)
        order = np.lexsort((caption_ids[rows], aliases))
        aliases, captions = aliases[order], caption_ids[rows[order]]
        is_first = np.ones(len(order), dtype=bool)
        is_first[1:] = (aliases[1:] != aliases[:-1]) | (captions[1:] != captions[:-1])
        self.image_ids, self.caption_ids = aliases[is_first], captions[is_first]

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> Self:
        return cls(compute_image_ids(examples), compute_caption_ids(examples))

    def find_positive_pairs(self, image_ids: np.ndarray, caption_ids: np.ndarray) -> np.ndarray:
        """Returns the pairs of the given images and captions that are in the index, without a dense mask.

        Returns:
            Sorted, distinct flat indices into a matrix (images, captions).
        """
        rows, aliases = list_aliases(image_ids)
        alias_indices, entries = find_matches(self.image_ids, aliases)
        rows, captions = rows[alias_indices], self.caption_ids[entries]
        # Most of an image's captions are not among `caption_ids`. A table lookup drops them faster than a search.
        is_candidate = np.isin(captions & PREFILTER_MASK, caption_ids & PREFILTER_MASK, kind="table")
        rows, captions, order = rows[is_candidate], captions[is_candidate], caption_ids.argsort()
        caption_indices, entries = find_matches(caption_ids[order], captions)
        return sort_unique(rows[caption_indices] * len(caption_ids) + order[entries])


def sort_unique(values: np.ndarray) -> np.ndarray:
    """Equals `np.unique`, whose hash table is several times slower than this on a few thousand integers."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] - 1) != 0]


def list_aliases(image_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and the value of each distinct id in each row of `image_ids` (images, 2)."""
    second_rows = np.flatnonzero(image_ids[:, 0] != image_ids[:, 1])
    rows = np.concatenate([np.arange(len(image_ids)), second_rows])
    return rows, np.concatenate([image_ids[:, 0], image_ids[second_rows, 1]])


def find_matches(sorted_values: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index into `queries` and the index into `sorted_values` of every pair of equal values."""
    starts = sorted_values.searchsorted(queries, side="left")
    counts = sorted_values.searchsorted(queries, side="right") - starts
    query_indices = np.repeat(np.arange(len(queries)), counts)
    return query_indices, np.arange(len(query_indices)) + (starts - counts.cumsum() + counts)[query_indices]
