"""Adding a task, and the type checking of tasks."""

import os
import subprocess
import sys

import pytest

from mapvl.modeling import MapConfig, MapForQuestionAnswering
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.tasks import TASKS, EvaluationResult
from mapvl.training.tasks.classification import Classification, build_label_config
from tests.helpers import ROOT, run_cli, write_dataset


class ExactAnswering(Classification[MapConfig, MapForQuestionAnswering]):
    """A new task: question answering with one true answer, trained by cross-entropy."""

    name = "exact_answering"
    schema = ExampleSchema.QUESTION
    head_component = "vqa"
    evaluated_components = ("vqa",)

    def get_config_values(self, examples, args):
        return build_label_config(sorted({example.answers[0] for example in examples}))

    def compute_metrics(self, model, predictions, examples, options):
        match_count = sum(label == row.answers[0] for label, row in zip(predictions.labels, examples, strict=True))
        metrics = {"examples": len(examples), "exact_match": 100 * match_count / len(examples)}
        return EvaluationResult(metrics, predictions.records)


@pytest.fixture
def registered_task():
    TASKS.append(task := ExactAnswering(MapForQuestionAnswering))
    yield task
    TASKS.remove(task)


def test_registered_task_gets_a_recipe_section_and_is_trained_and_evaluated(registered_task, map_checkpoint, tmp_path):
    dataset, output_directory = write_dataset(tmp_path / "data", "vqa"), tmp_path / "output"
    (recipe := tmp_path / "recipe.yaml").write_text("exact_answering: {max_steps: 2, global_batch_size: 8}")
    inputs = ("--model", map_checkpoint, "--recipe", recipe, "--dataset", dataset)
    result = run_cli("finetune", "--task", "exact_answering", *inputs, "--output_dir", output_directory)

    assert MapConfig.from_pretrained(output_directory).task == "exact_answering"
    assert "exact_match" in (output_directory / "README.md").read_text(encoding="utf-8")
    expected = result["validation"] | {"dataset": str(dataset)}
    assert expected["examples"] == 40
    for options in ((), ("--task", "exact_answering")):
        assert run_cli("eval", output_directory, "--dataset", dataset, *options) == expected


SUBPACKAGES = ("hub_cards", "modeling", "processing", "training")
MISSPELLED_TASK = """
from mapvl.modeling import MapConfig, MapForQuestionAnswering
from mapvl.training.tasks.classification import Classification


class Example(Classification[MapConfig, MapForQuestionAnswering]):
    def describe(self, config: MapConfig, model: MapForQuestionAnswering) -> None:
        print(config.num_samples, model.config.rerank_top_k, model.is_trained("vqa"))
        print(config.num_sample)
        print(model.config.rerank_topk)
        model.is_traind("vqa")
        self.model_class(config).clasify()
"""


def test_mypy_rejects_misspelled_model_methods_and_config_fields(tmp_path):
    # mypy reads the layout of the installed package, as `make typecheck` builds it.
    (package := tmp_path / "mapvl").mkdir()
    for path in (*(ROOT / "mapvl").glob("*"), *(ROOT / name for name in SUBPACKAGES)):
        (package / path.name).symlink_to(path)
    (tmp_path / "misspelled.py").write_text(MISSPELLED_TASK)
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    output = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "misspelled.py"],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        capture_output=True,
        text=True,
        check=False,
    ).stdout
    errors = [line for line in output.splitlines() if line.startswith("misspelled.py:") and ": error:" in line]
    assert [int(line.split(":")[1]) for line in errors] == [9, 10, 11, 12], output
