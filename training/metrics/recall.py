"""Recall at K, as the retrieval literature defines it."""

import datasets
import evaluate


class Recall(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        ids = datasets.List(datasets.Value("int64"))
        return evaluate.MetricInfo(
            description="The percentage of queries that have a relevant item among their first K.",
            citation="",
            inputs_description="predictions: each query's ranking. references: its relevant ones. ks: each K.",
            features=datasets.Features({"predictions": ids, "references": ids}),
        )

    def _compute(
        self, predictions: list[list[int]], references: list[list[int]], ks: tuple[int, ...] = (1, 5, 10)
    ) -> dict[str, float]:
        queries = list(zip(predictions, map(set, references), strict=True))
        return {
            f"r{k}": 100 * sum(not relevant.isdisjoint(ranking[:k]) for ranking, relevant in queries) / len(queries)
            for k in ks
        }
