"""COCO's caption metrics, from pycocoevalcap, with a tokenizer that hint no Java."""

import re
import shutil
import subprocess
from collections.abc import Sequence

import datasets
import evaluate
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.spice.spice import Spice

DEFAULT_SCORES = ("bleu", "rouge_l", "cider")
JAVA_SCORES = {"meteor": Meteor, "spice": Spice}

# The Penn Treebank's tokens, as Stanford's tokenizer writes them. Other punctuation is dropped.
TOKEN = re.compile(
    r"""
    -[lr][rsc]b-                                                      # a bracket that is already a token
    | (?:[a-z]\.)+(?!\w) | (?:mr|mrs|ms|dr|st|jr|sr|mt|vs|etc|inc|co|ave|blvd|rd|ft)\.(?!\w)
    | [a-z]\w*(?:\.[a-z]\w*)+ | \w+\.(?=[,;:])                        # example.com  bat.,
    | \d+(?:[.,:]\d+)+(?:-\w+)*                                       # 1,000  2.5-inch  2:30
    | can(?=not\b) | gon(?=na\b) | wan(?=na\b) | got(?=ta\b)
    | \w+?(?=n't\b) | n't\b | '(?:s|re|ve|ll|d|m|em|\d0s)\b | 'n\b'?   # contractions
    | (?:[odl]'(?=\w\w))?\w+(?:[-/]\w+)*                              # o'clock  t-shirt  and/or
    | [!?]{2,} | \#[a-z]+ | [^\w\s.,;:!?'"`\-\u2013\u2014\u2026\u201c\u201d]
    """,
    re.VERBOSE,
)
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}


def tokenize(text: str) -> str:
    """Returns the lower-case Treebank tokens of `text`, separated by spaces."""
    tokens = TOKEN.findall(re.sub("[\u2018\u2019]", "'", text.lower()))
    return " ".join(BRACKETS.get(token, token) for token in tokens)


def require_java(scores: Sequence[str]) -> None:
    """Raises `RuntimeError` if one of `scores` needs Java and it is not installed."""
    if (requested := [name for name in scores if name in JAVA_SCORES]) and shutil.which("java") is None:
        raise RuntimeError(
            f"{' and '.join(requested)} cannot run without Java; install it (on Debian, default-jre-headless)"
        )


class CaptionScores(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="BLEU-1 to BLEU-4, ROUGE-L and CIDEr, and on request METEOR and SPICE, all times 100.",
            citation="",
            inputs_description="predictions: a caption for each image. references: its reference captions. "
            "scores: any of bleu, rouge_l, cider, meteor and spice. tokenized: the texts are Treebank tokens already.",
            features=datasets.Features({"predictions": text, "references": datasets.List(text)}),
        )

    def _compute(
        self,
        predictions: list[str],
        references: list[list[str]],
        scores: Sequence[str] = DEFAULT_SCORES,
        tokenized: bool = False,
    ) -> dict[str, float]:
        """Skips an image whose references have no tokens, since it cannot be scored."""
        if unknown := set(scores) - {*DEFAULT_SCORES, *JAVA_SCORES}:
            raise ValueError(f"unknown scores: {', '.join(sorted(unknown))}")
        require_java(scores)
        prepare_text = str.strip if tokenized else tokenize
        tokenized_references = ([tokens for text in texts if (tokens := prepare_text(text))] for texts in references)
        references_by_row = {row: texts for row, texts in enumerate(tokenized_references) if texts}
        if not references_by_row:
            raise RuntimeError("no reference caption contains a word")
        hypotheses = {row: [prepare_text(predictions[row])] for row in references_by_row}

        result: dict[str, float] = {}
        if "bleu" in scores:
            result |= {
                f"bleu{n}": value
                for n, value in enumerate(Bleu().compute_score(references_by_row, hypotheses, 0)[0], start=1)
            }
        for name, scorer in {"rouge_l": Rouge, "cider": Cider, **JAVA_SCORES}.items():
            try:
                result |= {name: scorer().compute_score(references_by_row, hypotheses)[0]} if name in scores else {}
            except (OSError, subprocess.CalledProcessError) as error:
                hint = "; it downloads Stanford CoreNLP at first use" if name == "spice" else ""
                raise RuntimeError(f"{name} failed{hint}: {error}") from None
        return {name: 100 * float(value) for name, value in result.items()}
