"""The task registry. A new task is a module in this package and an entry in `TASKS`.

Recipe sections, `--task` and evaluation all look tasks up here.
"""

import mapvl.modeling as modeling
from mapvl.training.tasks.base import AnyTask, CalibrationResult, EvalOptions, EvaluationResult, Metrics, Task
from mapvl.training.tasks.captioning import Captioning
from mapvl.training.tasks.classification import Entailment, Reasoning
from mapvl.training.tasks.pretraining import MapPretraining, UniVLPretraining
from mapvl.training.tasks.prompts import PromptedEntailment, PromptedImageClassification, PromptedQuestionAnswering
from mapvl.training.tasks.retrieval import Retrieval
from mapvl.training.tasks.video_captioning import VideoCaptioning
from mapvl.training.tasks.vqa import QuestionAnswering
from mapvl.training.tasks.zero_shot import MapImageClassification
from mapvl.training.utils.errors import UsageError, format_list

__all__ = [
    "TASKS",
    "AnyTask",
    "CalibrationResult",
    "EvalOptions",
    "EvaluationResult",
    "Metrics",
    "Task",
    "find_task",
    "get_task_names",
]

TASKS: list[AnyTask] = [
    MapPretraining(modeling.MapForPreTraining),
    Retrieval(modeling.MapForRetrieval),
    QuestionAnswering(modeling.MapForQuestionAnswering),
    Reasoning(modeling.MapForSequenceClassification),
    Entailment(modeling.MapForSequenceClassification),
    MapImageClassification(modeling.MapForImageClassification),
    UniVLPretraining(modeling.UniVLForPreTraining),
    Retrieval(modeling.UniVLForRetrieval),
    Captioning(modeling.UniVLForConditionalGeneration),
    PromptedQuestionAnswering(modeling.UniVLForQuestionAnswering),
    PromptedImageClassification(modeling.UniVLForImageClassification),
    PromptedEntailment(modeling.UniVLForSequenceClassification),
    VideoCaptioning(modeling.SwinPDEForConditionalGeneration),
]


def get_task_names() -> list[str]:
    """Returns the distinct names of the registered tasks."""
    return list(dict.fromkeys(task.name for task in TASKS))


def find_task(model_type: str, name: str) -> AnyTask:
    """Returns the task `name` of the model family `model_type`, or raises `UsageError`."""
    tasks = {task.name: task for task in TASKS if task.model_type == model_type}
    if name not in tasks:
        raise UsageError(f"{model_type} has no task {name}; its tasks are {format_list(tasks)}")
    return tasks[name]
