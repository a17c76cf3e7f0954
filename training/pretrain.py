"""Pre-trains a model: `accelerate launch training/pretrain.py --help`."""

import sys
from collections.abc import Sequence

from mapvl.training.utils.errors import run_program
lazy from mapvl.training.command_line import run_training_command  # Imports torch.


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_training_command(argv, pretraining=True))


if __name__ == "__main__":
    main(sys.argv[1:])
