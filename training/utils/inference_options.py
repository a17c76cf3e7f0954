"""The options of the inference commands that trade a little accuracy for speed."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass

lazy import torch

from mapvl.training.utils.hardware import has_native_bf16
lazy from mapvl.modeling import MapvlPreTrainedModel
lazy from mapvl.processing import MapProcessor


def add_inference_options(parser: ArgumentParser) -> None:
    parser.add_argument("--precision", choices=["fp32", "bf16", "int8"], default="fp32", help="int8 runs on the CPU.")
    parser.add_argument("--reduced_jpeg", action="store_true", help="Decode a large JPEG at a fraction of its size.")


@dataclass(frozen=True)
class InferenceOptions:
    precision: str = "fp32"
    reduced_jpeg: bool = False

    @classmethod
    def from_args(cls, args: Namespace) -> InferenceOptions:
        if args.precision == "bf16" and not has_native_bf16(cls().device):
            logging.getLogger("mapvl").info("this hardware has no bf16, so fp32 is used; on a CPU, try int8")
            return cls("fp32", args.reduced_jpeg)
        return cls(args.precision, args.reduced_jpeg)

    @property
    def device(self) -> torch.device:
        accelerator = None if self.precision == "int8" else torch.accelerator.current_accelerator(check_available=True)
        return accelerator or torch.device("cpu")

    def apply(self, model: MapvlPreTrainedModel, processor: MapProcessor) -> tuple[MapvlPreTrainedModel, MapProcessor]:
        if self.reduced_jpeg:
            processor.image_processor.reduced_jpeg = True
        return model.to(self.device).with_precision(self.precision), processor
