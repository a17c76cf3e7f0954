"""VQA accuracy (Antol et al. 2015), with the normalization of the official evaluation."""

import functools
import re

import datasets
import evaluate

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
ARTICLES = {"a", "an", "the"}
NUMBERS = {"none": "0"} | {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
}
# Normalization restores a missing apostrophe in these words.
CONTRACTED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
CONTRACTIONS = {
    word[:index] + word[index + 1 :]: word
    for word in CONTRACTED.split()
    for index, character in enumerate(word)
    if character == "'"
}


def trim_answer(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@functools.lru_cache(maxsize=2**18)
def normalize_answer(answer: str) -> str:
    """Returns `answer` in lower case, with digits and apostrophes, and without articles or punctuation."""
    original = answer = trim_answer(answer)
    has_thousands = re.search(r"\d,\d", original)
    for mark in PUNCTUATION:
        is_next_to_space = f"{mark} " in original or f" {mark}" in original
        answer = answer.replace(mark, "" if is_next_to_space or has_thousands else " ")
    words = (NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", answer).lower().split())
    return " ".join(CONTRACTIONS.get(word, word) for word in words if word not in ARTICLES)


def compute_consensus_accuracy(matches: int, annotators: int) -> float:
    """Returns `min(1, matches / 3)`, averaged over omitting each annotator. For one annotator it is exact match."""
    if annotators == 1:
        return float(matches)
    return (matches * min(1, (matches - 1) / 3) + (annotators - matches) * min(1, matches / 3)) / annotators


def score_answer(prediction: str, answers: list[str]) -> float:
    """Returns the accuracy of `prediction`, from 0 to 1."""
    # If several annotators gave identical answers, the official evaluation does not normalize.
    unanimous = len(answers) > 1 and len(set(map(trim_answer, answers))) == 1
    normalize = trim_answer if unanimous else normalize_answer
    return compute_consensus_accuracy(
        [normalize(answer) for answer in answers].count(normalize(prediction)), len(answers)
    )


class VqaAccuracy(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Agreement with the annotators, from 0 to 100.",
            citation="Antol et al., VQA: Visual Question Answering, ICCV 2015.",
            inputs_description="predictions: an answer for each question. references: its annotators' answers.",
            features=datasets.Features({"predictions": text, "references": datasets.List(text)}),
        )

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        return {"accuracy": 100 * sum(map(score_answer, predictions, references, strict=True)) / len(predictions)}
