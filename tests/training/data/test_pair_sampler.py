import random
import time
import timeit
from collections import Counter
from dataclasses import replace
from itertools import pairwise, permutations

import pytest
import torch

from mapvl.processing import MapImageProcessor, MapProcessor
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.caption_index import CaptionIndex
from mapvl.training.data.example_arrays import ExampleArrays
from mapvl.training.data.examples import Example
from mapvl.training.data.pair_sampler import ItmPairSampler, RankingPairSampler
from mapvl.training.data.sampler import SeededExample
from tests.helpers import make_numbered_example, make_tiny_map_config
from tests.training.task_setups import get_tokenizer


@pytest.fixture(scope="module")
def batch_encoder():
    return BatchEncoder(MapProcessor(MapImageProcessor(32), get_tokenizer()))


@pytest.fixture(scope="module")
def create_sampler(batch_encoder):
    config = make_tiny_map_config(num_negatives=3)

    def create(sampler_class, step, dataset=None, boundaries=(), interval=1, seed=0):
        """Returns the sampler of the examples `step`, which are split into micro-batches at `boundaries`."""
        seeded_examples = [SeededExample(example, position, seed) for position, example in enumerate(step)]
        micro_batches = [
            ExampleArrays.from_examples(
                seeded_examples[start:stop], batch_encoder.get_text_inputs([row.text for row in step[start:stop]])
            )
            for start, stop in pairwise([0, *boundaries, len(step)])
        ]
        index = dataset and CaptionIndex.from_examples(dataset)
        return sampler_class(config, batch_encoder, dataset or step, index, interval, False, micro_batches)

    return create


def make_overlapping_examples(count):
    """Returns examples in which both images and captions recur."""
    rng = random.Random(0)
    return [make_numbered_example(rng.randrange(count // 3), f"a {rng.randrange(count // 2)}") for _ in range(count)]


@pytest.mark.parametrize("has_index", [True, False])
def test_positive_pair_mask_equals_a_brute_force_search(create_sampler, has_index):
    dataset = make_overlapping_examples(150)
    step = dataset[:60]
    true_pairs = {(example.media_file, example.text) for example in (dataset if has_index else step)}
    expected = [[(image.media_file, text.text) in true_pairs for text in step] for image in step]
    sampler = create_sampler(ItmPairSampler, step, dataset if has_index else None, boundaries=(7, 30))
    assert sampler.build_positive_pair_mask().tolist() == expected


def test_caption_is_positive_for_every_image_that_has_it_in_any_spelling(create_sampler):
    rows = [(1, "a dog"), (1, "a pet"), (2, "A dog ."), (3, "a car")]
    dataset = [make_numbered_example(*row) for row in rows]
    mask = create_sampler(ItmPairSampler, dataset[1:], dataset).build_positive_pair_mask()
    assert mask.int().tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 1]]


def test_images_that_share_a_public_id_or_a_digest_share_their_captions(create_sampler):
    def make_example(content, public_id, text):
        return Example((replace(make_numbered_example(content).media_file, public_id=public_id),), text)

    step = [make_example(1, "coco:1", "a"), make_example(2, "coco:1", "b"), make_example(1, None, "c")]
    mask = create_sampler(ItmPairSampler, step).build_positive_pair_mask()
    assert mask.int().tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize("interval", [1, 3])
def test_every_second_itm_anchor_gets_a_text_that_does_not_describe_it(create_sampler, interval):
    sampler = create_sampler(ItmPairSampler, make_overlapping_examples(90), interval=interval)
    images, texts = sampler.sample_pairs().T
    assert images.tolist() == list(range(0, 90, interval))
    assert torch.equal(images[::2], texts[::2])
    assert not sampler.build_positive_pair_mask()[images[1::2], texts[1::2]].any()


def test_itm_negatives_are_uniform_over_the_texts_that_do_not_describe_the_image(create_sampler):
    step = [make_numbered_example(image, f"a {text}") for text, image in enumerate([1, 0, 0, 2, 0, 3, 4, 0])]
    counts = Counter(int(create_sampler(ItmPairSampler, step, seed=seed).sample_pairs()[1, 1]) for seed in range(800))
    assert counts == pytest.approx(dict.fromkeys([0, 3, 5, 6], 200), abs=45)


def test_image_that_every_text_describes_keeps_its_own_text(create_sampler):
    step = [make_numbered_example(0, text) for text in "abcd"]
    assert create_sampler(ItmPairSampler, step).sample_pairs().tolist() == [[row, row] for row in range(4)]


def test_step_with_too_few_texts_is_padded_with_negatives_from_the_dataset(create_sampler):
    dataset = [make_numbered_example(number, f"a {number}") for number in range(500)]
    sampler = create_sampler(RankingPairSampler, dataset[:2], dataset)
    inputs, pair_count = sampler.build_micro_batch_inputs(range(2), sampler.sample_pairs())
    assert pair_count == len(inputs["extra_text_inputs"]["input_ids"]) == 2
    assert inputs["pairs"][..., 1].sort().values.tolist() == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("sampler_class", [ItmPairSampler, RankingPairSampler])
def test_micro_batch_inputs_refer_to_the_same_texts_as_the_whole_step(create_sampler, batch_encoder, sampler_class):
    step = make_overlapping_examples(30)
    whole = create_sampler(sampler_class, step, interval=2)
    sampler = create_sampler(sampler_class, step, boundaries=(7, 8, 19), interval=2)
    pairs, mask = sampler.sample_pairs(), whole.build_positive_pair_mask()
    assert torch.equal(pairs, whole.sample_pairs())
    row_by_seed = {SeededExample(example, row, 0).key: row for row, example in enumerate(step)}

    global_pairs = []
    for start, stop in pairwise([0, 7, 8, 19, 30]):
        inputs, pair_count = sampler.build_micro_batch_inputs(range(start, stop), pairs)
        rows = torch.tensor([row_by_seed[seed] for seed in inputs["example_seeds"].tolist()])
        global_pairs.append(rows[inputs["pairs"]])
        assert pair_count == len(inputs["pairs"])
        assert torch.equal(inputs["positive_pair_mask"], mask[start:stop, rows])
        extra_texts = [step[row].text for row in rows[stop - start :]]
        expected = batch_encoder.get_text_inputs(extra_texts) if extra_texts else None
        torch.testing.assert_close(inputs.get("extra_text_inputs"), expected)
    assert torch.equal(torch.cat(global_pairs), pairs)


def test_ranking_candidates_are_the_own_text_and_distinct_uniform_negatives(create_sampler):
    step = [make_numbered_example(image, f"a {text}") for text, image in enumerate([1, 0, 0, 2, 0, 3, 4, 0])]
    rows = [create_sampler(RankingPairSampler, step, seed=seed).sample_pairs()[1] for seed in range(720)]
    assert {(*row[:, 0].tolist(), int(row[0, 1])) for row in rows} == {(1, 1, 1, 1, 1)}
    counts = Counter(tuple(row[1:, 1].tolist()) for row in rows)
    assert counts == pytest.approx(dict.fromkeys(permutations([0, 3, 5, 6], 3), 30), abs=20)


def test_anchor_with_too_few_negatives_gets_all_of_them(create_sampler):
    step = [make_numbered_example(image, f"a {text}") for text, image in enumerate([0, 0, 1, 0, 0, 0])]
    candidates = create_sampler(RankingPairSampler, step).sample_pairs()[0, :, 1].tolist()
    assert candidates[:2] == [0, 2]
    assert len(set(candidates)) == 4


def test_pairing_a_step_of_4096_takes_under_50_ms(create_sampler):
    dataset = [make_numbered_example(index // 5, f"a {index}") for index in range(20_000)]
    template = create_sampler(ItmPairSampler, random.Random(0).sample(dataset, 4096), dataset, range(128, 4096, 128))

    def pair_step():
        sampler = replace(template, static_shapes=True)
        pairs = sampler.sample_pairs()
        return [sampler.build_micro_batch_inputs(range(start, start + 128), pairs) for start in range(0, 4096, 128)]

    assert sum(pair_count for _, pair_count in pair_step()) == 4096
    assert min(timeit.repeat(pair_step, timer=time.thread_time, repeat=10, number=1)) < 0.05
