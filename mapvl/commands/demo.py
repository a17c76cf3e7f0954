"""`mapvl demo`: serves a local web page for trying a checkpoint."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

from mapvl.training.utils.errors import UsageError, UsageErrorParser, run_program
from mapvl.training.utils.inference_options import InferenceOptions, add_inference_options
lazy from mapvl.hub_cards.app import MAX_UPLOAD, build_demo
lazy from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint


def run_demo_command(argv: Sequence[str]) -> None:
    parser = UsageErrorParser(prog="mapvl demo", description="Serves a page on 127.0.0.1 until you press Ctrl-C.")
    parser.add_argument("checkpoint", help="A checkpoint directory or a Hub id.")
    parser.add_argument("--port", type=int, help="By default, the first free port from 7860.")
    add_inference_options(parser)
    args = parser.parse_args(argv)
    if find_spec("gradio") is None:
        raise UsageError('the demo needs Gradio; in mapvl\'s directory, run `pip install ".[demo]"`')
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")

    model, processor = load_checkpoint(args.checkpoint)
    blocks = build_demo(build_pipeline(*InferenceOptions.from_args(args).apply(model, processor)), args.checkpoint)
    blocks.launch(server_name="127.0.0.1", server_port=args.port, share=False, max_file_size=MAX_UPLOAD)


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_demo_command(argv))
