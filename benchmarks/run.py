"""Times mapvl against its baselines, on a GPU if there is one: `python benchmarks/run.py [--only NAME] [--json]`."""

import argparse
import gc
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks import captioning, image_loading, map_inference, map_training, peers, training_throughput
from benchmarks.measurement import BenchmarkResult
from benchmarks.training_throughput import ThroughputOptions
from mapvl.training.utils.hardware import use_fastest_matmul, use_huge_pages


def get_benchmarks(options: ThroughputOptions) -> dict[str, Callable[[], BenchmarkResult]]:
    return {
        "map-pretrain-step": map_training.benchmark_pretrain_step,
        "map-pretrain-memory": map_training.benchmark_pretrain_memory,
        "map-rerank": map_inference.benchmark_rerank,
        "map-retrieval": map_inference.benchmark_retrieval,
        "map-vqa": map_inference.benchmark_vqa,
        "map-match": peers.benchmark_match,
        "map-match-single": peers.benchmark_match_single,
        "search-index": peers.benchmark_search_index,
        "univl-caption-pipeline": peers.benchmark_caption_pipeline,
        "univl-caption": captioning.benchmark_univl_caption,
        "univl-caption-batch": partial(captioning.benchmark_univl_caption, image_count=4),
        "swinpde-caption": captioning.benchmark_swinpde_caption,
        "image-loading": image_loading.benchmark_image_loading,
        **{
            workload.name: partial(training_throughput.benchmark_throughput, workload, options)
            for workload in training_throughput.WORKLOADS
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(get_benchmarks(ThroughputOptions())), nargs="+", action="extend")
    parser.add_argument("--json", action="store_true", help="Print the rows as a JSON list.")
    group = parser.add_argument_group("for the throughput rows")
    group.add_argument("--tiny", action="store_true", help="Use tiny models, to rehearse the rows on a CPU.")
    group.add_argument("--profile", action="store_true", help="Print the most expensive kernels of one step.")
    group.add_argument(
        "--training_options", type=json.loads, default={}, metavar="JSON", help="Such as '{\"torch_compile\": false}'."
    )
    args = parser.parse_args()
    use_huge_pages()
    use_fastest_matmul()

    benchmarks = get_benchmarks(ThroughputOptions(args.tiny, args.profile, args.training_options))
    results, failed_names = [], []
    for name in args.only or benchmarks:
        gc.collect()  # Frees the previous row's model.
        try:
            with redirect_stdout(sys.stderr):
                result = benchmarks[name]()
        except Exception:
            traceback.print_exc()
            failed_names.append(name)
            continue
        results.append(result)
        comparison = f"{result.ours:.4g} against {result.baseline:.4g} {result.unit}, {result.ratio:.2f}x"
        print(f"{name}: {comparison} ({result.note})", file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps([asdict(result) for result in results]))
    if failed_names:
        sys.exit(f"failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
