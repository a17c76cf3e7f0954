import json
import shutil

import pyarrow.parquet as pq
import pytest
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from mapvl.training.metrics import load_metric
from mapvl.training.metrics.caption_scores import tokenize

needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="needs Java")


@pytest.fixture(scope="module")
def coco(shared):
    predictions, references, published = (
        json.loads((shared / "data/caption-metrics" / f"{name}.json").read_text(encoding="utf-8"))
        for name in ("predictions", "references", "published_scores")
    )
    return {
        "predictions": [predictions[key][0] for key in predictions],
        "references": [references[key] for key in predictions],
    }, published


def test_scores_equal_the_published_ones(coco):
    captions, published = coco
    expected = {f"bleu{n}": value for n, value in enumerate(published["Bleu"], start=1)}
    expected |= {"rouge_l": published["ROUGE_L"], "cider": published["CIDEr"]}
    scores = load_metric("caption_scores").compute(**captions, tokenized=True)
    assert scores == pytest.approx({name: 100 * value for name, value in expected.items()}, abs=1e-4)


@needs_java
def test_meteor_equals_the_published_score(coco):
    captions, published = coco
    scores = load_metric("caption_scores").compute(**captions, scores=["meteor"], tokenized=True)
    assert scores == pytest.approx({"meteor": 100 * published["METEOR"]}, abs=1e-2)


@needs_java
def test_tokens_equal_the_reference_tokenizers_on_flickr8k(shared):
    rows = pq.read_table(shared / "data/flickr8k", columns=["caption"])["caption"].to_pylist()
    texts = [text for captions in rows for text in captions]
    expected = PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})[0]
    differing = [(text, tokens) for text, tokens in zip(texts, expected, strict=True) if tokenize(text) != tokens]
    assert len(texts) == 35000
    assert differing == []


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A dog's T-shirt, (red).", "a dog 's t-shirt -lrb- red -rrb-"),
        ('They can\u2019t read "STOP" at 2:30!', "they ca n't read stop at 2:30"),
        ("Mr. Li cannot pay $1,000 in the U.S. -- black/white", "mr. li can not pay $ 1,000 in the u.s. black/white"),
    ],
)
def test_tokens_follow_the_penn_treebank(text, tokens):
    assert tokenize(text) == tokens


@pytest.mark.parametrize("empty", ["", " ", "..."])
def test_empty_prediction_scores_zero(empty):
    references = [["a dog runs on the grass", ""], ["two men sit by a lake"]]
    scores = load_metric("caption_scores").compute(predictions=[empty, empty], references=references)
    assert scores == pytest.approx(dict.fromkeys(scores, 0), abs=1e-6)
    half = load_metric("caption_scores").compute(predictions=[empty, references[1][0]], references=references)
    assert half["rouge_l"] == pytest.approx(50)


def test_missing_java_raises_an_error_that_names_the_package(monkeypatch, tmp_path):
    metric = load_metric("caption_scores")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"meteor and spice cannot run without Java.*default-jre-headless"):
        metric.compute(predictions=["a"], references=[["a"]], scores=["cider", "meteor", "spice"])
    assert metric.compute(predictions=["a b"], references=[["a b"]])["rouge_l"] == 100
