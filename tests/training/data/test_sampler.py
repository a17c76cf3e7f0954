"""The order of the training examples, and its partitioning into micro-batches."""

from collections import Counter
from itertools import batched, pairwise

import pytest

from mapvl.training.data.examples import get_unique_media
from mapvl.training.data.sampler import BatchPartitioning, EpochSampler, SeededExample, shuffle_example_images
from tests.helpers import make_numbered_example


def test_each_epoch_is_new_permutation_of_all_examples():
    sampler = EpochSampler([make_numbered_example(number, str(number)) for number in range(50)], seed=1)
    first, second = ([sampler[position].text for position in range(start, start + 50)] for start in (0, 50))
    assert first != second
    assert Counter(first) == Counter(second) == Counter(map(str, range(50)))
    assert len({SeededExample(sampler[position], position, 1).key for position in range(100)}) == 100


def test_image_groups_are_consecutive_and_limited_to_their_size():
    """Ten images have 3 rows and ten have 6, so at most 4 rows in a group gives 30 groups of 3."""
    images = [*range(20)] * 3 + [*range(10)] * 3
    rows = [make_numbered_example(image, str(index)) for index, image in enumerate(images)]
    sampler = EpochSampler(rows, seed=1, image_group_size=4)
    epochs = [[int(sampler[position].text) for position in range(start, start + 90)] for start in (0, 90)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(90))
    first, second = ({frozenset(group) for group in batched(epoch, 3, strict=True)} for epoch in epochs)
    assert all(len({images[index] for index in group}) == 1 for group in first | second)
    assert first != second
    assert sum(images[left] != images[right] for left, right in pairwise(epochs[0])) > 24


@pytest.mark.parametrize(
    ("batch_size", "accumulation_steps", "world_size"), [(8, 1, 1), (12, 3, 2), (7, 2, 3), (2, 1, 4)]
)
def test_batch_partitioning_assigns_each_position_to_one_micro_batch(batch_size, accumulation_steps, world_size):
    partitionings = [BatchPartitioning(batch_size, accumulation_steps, world_size, rank) for rank in range(world_size)]
    positions = [
        position
        for micro_batch_index in range(3 * accumulation_steps)
        for partitioning in partitionings
        for position in partitioning.get_positions(micro_batch_index)
    ]
    assert positions == list(range(3 * batch_size))


@pytest.mark.parametrize("count", [2, 3, 50])
def test_shuffled_image_baseline_replaces_every_image(count):
    examples = [make_numbered_example(number % count) for number in range(2 * count)]
    shuffled = shuffle_example_images(examples)
    assert all(before.media_file != after.media_file for before, after in zip(examples, shuffled, strict=True))
    assert set(get_unique_media(shuffled)) == set(get_unique_media(examples))
