import itertools

import pytest
import torch

from mapvl.modeling import MapForRetrieval
from mapvl.processing import MapImageProcessor, MapProcessor
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import Example, ExampleSchema, get_unique_media
from mapvl.training.data.synthetic import scenes
from mapvl.training.evaluation.ranking import Gallery, Shortlist, Shortlists, compute_blockwise_top_k
from mapvl.training.evaluation.retrieval_calibration import fit_rerank_weight
from mapvl.training.initialization.tokenizers import build_tokenizer
from mapvl.training.metrics import load_metric
from mapvl.training.metrics.vqa_accuracy import compute_consensus_accuracy, normalize_answer
from mapvl.training.tasks import EvalOptions, find_task
from mapvl.training.tasks.classification import build_label_config
from mapvl.training.tasks.vqa import SoftTargetEncoder, build_answer_list
from tests.helpers import make_tiny_map_config, perturb_weights


def test_recall_counts_queries_with_any_correct_item():
    result = load_metric("recall").compute(predictions=[[3, 1, 2], [0, 1, 2]], references=[[1, 2], [0]], ks=(1, 2))
    assert result == {"r1": 50, "r2": 100}


def test_consensus_is_the_mean_over_all_choices_of_nine_annotators():
    for matches in range(11):
        is_match = [1] * matches + [0] * (10 - matches)
        assert compute_consensus_accuracy(matches, 10) == pytest.approx(
            sum(min(1, sum(subset) / 3) for subset in itertools.combinations(is_match, 9)) / 10
        )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The Dog.", "dog"),
        ("Two", "2"),
        ("dont know", "don't know"),
        ("1,000", "1000"),
        ("t-shirt", "t shirt"),
        ("2.5", "2.5"),
        ("3:30", "3:30"),
    ],
)
def test_normalize_answer_follows_the_official_rules(answer, expected):
    assert normalize_answer(answer) == expected


@pytest.mark.parametrize(
    ("prediction", "answers", "accuracy"),
    [
        ("2", ["two", "2"] + ["3"] * 8, 60),
        ("no", ["yes"] * 10, 0),
        ("Desk", ["desk"], 100),
        ("book", ["book, desk"], 0),
        ("", ["a cat"], 0),
    ],
)
def test_vqa_accuracy_equals_the_official_score(prediction, answers, accuracy):
    result = load_metric("vqa_accuracy").compute(predictions=[prediction], references=[answers])
    assert result["accuracy"] == pytest.approx(accuracy)


def test_answer_list_merges_spellings_and_targets_are_consensus_scores():
    examples = [
        Example((), "q", answers) for answers in (("two",) * 7 + ("2", "red", "rare"), ("2",), ("red",), ("blue",))
    ]
    answers = build_answer_list(examples, min_count=1, limit=2)
    assert answers == ["two", "red"]
    assert build_answer_list(examples, min_count=2, limit=9) == ["two"]
    targets = SoftTargetEncoder(make_tiny_map_config(**build_label_config(answers))).compute_scores(examples)
    torch.testing.assert_close(targets, torch.tensor([[1, 0.3], [1, 0], [0, 1], [0, 0]]))


@pytest.mark.parametrize(("rows", "columns", "block"), [(23, 40, 5), (3, 4, 2), (1, 1, 1)])
def test_blockwise_top_k_equals_top_k_of_the_matrix(rows, columns, block):
    matrix = torch.randn(rows, columns)
    shortlists = compute_blockwise_top_k(iter(matrix.split(block)), 10)
    assert torch.equal(shortlists.texts.items, matrix.topk(min(10, columns)).indices)
    assert torch.equal(shortlists.images.items, matrix.T.topk(min(10, rows)).indices)


def test_fit_rerank_weight_recovers_the_weight_of_simulated_queries():
    shortlist, match = torch.randn(2, 5000, 8)
    text_to_image_index = torch.multinomial((2 * shortlist + match).softmax(1), 1)[:, 0]
    side = Shortlist(torch.arange(8).expand(5000, -1), shortlist, match)
    assert fit_rerank_weight(Shortlists(side, side), Gallery([], [], text_to_image_index)) == pytest.approx(
        0.5, abs=0.05
    )


def build_model_with_tower_counters(model_class, **values):
    processor = MapProcessor(MapImageProcessor(32), build_tokenizer([]), 32)
    config = make_tiny_map_config(**values)
    config.text_config.vocab_size, config.text_config.pad_token_id = len(processor.tokenizer), 0
    model, batch_sizes = perturb_weights(model_class(config)), {"image_tower": [], "text_tower": []}
    for name, sizes in batch_sizes.items():
        getattr(model.map, name).register_forward_hook(lambda _, __, out, sizes=sizes: sizes.append(len(out)))
    return model, BatchEncoder(processor), batch_sizes


@torch.no_grad()
@pytest.mark.parametrize(
    ("values", "rerank"),
    [({}, 0), ({}, 4), ({"rerank_weight": 30.0}, 4), ({}, 1000), ({"trained_parts": ["matching", "sampling"]}, None)],
)
def test_retrieval_equals_brute_force_and_runs_each_tower_once_for_an_item(values, rerank):
    model, batch_encoder, batch_sizes = build_model_with_tower_counters(MapForRetrieval, **values)
    examples = scenes.generate_splits(ExampleSchema.CAPTION)["test"][:30]
    scores = find_task("map", "retrieval").evaluate(
        model, batch_encoder, examples, EvalOptions(batch_size=7, rerank=rerank)
    )
    assert {name: sum(sizes) for name, sizes in batch_sizes.items()} == {"image_tower": 15, "text_tower": 30}

    batch = batch_encoder.get_image_inputs(get_unique_media(examples)) | batch_encoder.get_text_inputs(
        [example.text for example in examples]
    )
    batch = batch_encoder.move_to_device(batch, model.device)
    match = model.map.match(**batch, pairs=torch.cartesian_prod(torch.arange(15), torch.arange(30))).scores.view(15, 30)
    shortlist_scores = match if rerank is None else model(**batch).logits_per_image
    rerank_scores = shortlist_scores + 30 * match if "rerank_weight" in values else match
    is_positive = torch.arange(15)[:, None] == torch.arange(30) // 2
    for name, matrices in (
        ("tr", (shortlist_scores, rerank_scores, is_positive)),
        ("ir", (shortlist_scores.T, rerank_scores.T, is_positive.T)),
    ):
        ranks = []
        for shortlist_row, rerank_row, expected in zip(*matrices, strict=True):
            order = shortlist_row.argsort(descending=True).tolist()
            order[: rerank or 0] = sorted(
                order[: rerank or 0], key=lambda item, rerank_row=rerank_row: -rerank_row[item]
            )
            ranks.append(expected[order].int().argmax().item())
        for k in (1, 5, 10):
            assert scores[f"{name}_r{k}"] == round(100 * sum(rank < k for rank in ranks) / len(ranks), 2)


@torch.no_grad()
def test_predictions_keep_their_order_and_encode_an_image_once():
    model, batch_encoder, batch_sizes = build_model_with_tower_counters(
        find_task("map", "vqa").model_class, initializer_range=0.5, **build_label_config("abcdefgh")
    )
    examples = scenes.generate_splits(ExampleSchema.QUESTION)["test"][:18]
    examples = examples[::2] + examples[1::2]
    batched_labels = find_task("map", "vqa").predict(model, batch_encoder, examples, EvalOptions(batch_size=2)).labels
    assert sum(batch_sizes["image_tower"]) == 6
    assert len(set(batched_labels)) > 1
    assert batched_labels == [
        find_task("map", "vqa").predict(model, batch_encoder, [example], EvalOptions(1)).labels[0]
        for example in examples
    ]
