"""Scores the direction in SwinPDE's captions of moving scenes: `python benchmarks/motion.py CHECKPOINT`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from torch import Tensor

from mapvl.modeling import SwinPDEModel
from mapvl.processing import SwinPDEProcessor
from mapvl.training.data.synthetic.moving_scenes import OPPOSITE, generate_splits


def compute_motion_accuracies(checkpoint: str | Path) -> dict[str, float]:
    """A reversed clip is correct if its caption has the opposite direction. `still` repeats the first frame."""
    model, processor = SwinPDEModel.from_pretrained(checkpoint), SwinPDEProcessor.from_pretrained(checkpoint)
    examples = generate_splits()["validation"]
    clips = processor(videos=[e.media_file.read_bytes() for e in examples], return_tensors="pt")["pixel_values_videos"]
    directions = [example.text.split()[-1] for example in examples]

    def compute_accuracy(videos: Tensor, expected: Sequence[str]) -> float:
        captions = processor.batch_decode(model.generate(pixel_values_videos=videos), skip_special_tokens=True)
        is_correct = [OPPOSITE.keys() & text.split() == {word} for text, word in zip(captions, expected, strict=True)]
        return round(100 * sum(is_correct) / len(is_correct), 1)

    return {
        "forwards": compute_accuracy(clips, directions),
        "reversed": compute_accuracy(clips.flip(1), [OPPOSITE[word] for word in directions]),
        "still": compute_accuracy(clips[:, :1].expand_as(clips), directions),
    }


if __name__ == "__main__":
    print(json.dumps(compute_motion_accuracies(sys.argv[1])))
