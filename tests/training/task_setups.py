"""A random tiny model for each task, with its processor and examples."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor, SwinPDEProcessor, UniVLProcessor
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.sampler import SeededExample
from mapvl.training.data.synthetic import moving_scenes, scenes
from mapvl.training.initialization.tokenizers import build_tokenizer, get_special_token_ids
from mapvl.training.tasks import find_task
from tests.helpers import SIZES, make_tiny_map_config, make_tiny_swinpde_config, make_tiny_univl_config, perturb_weights

MAX_TEXT_LENGTH = 32
# The model type, the task, and the config values.
TASK_VARIANTS = {
    "map-pretraining": ("map", "pretraining", {"ambiguity_weight": 0.1}),
    "map-retrieval": ("map", "retrieval", {"num_negatives": 3}),
    "map-vqa": ("map", "vqa", {}),
    "map-reasoning": ("map", "reasoning", {}),
    "map-entailment": ("map", "entailment", {}),
    "map-classification": ("map", "classification", {}),
    "univl-pretraining": ("univl", "pretraining", {}),
    "univl-pretraining-pseudo-masks": ("univl", "pretraining", {"pseudo_masks": True}),
    "univl-retrieval": ("univl", "retrieval", {"num_negatives": 3}),
    "univl-caption": ("univl", "caption", {}),
    "univl-vqa-lcp": ("univl", "vqa", {"method": "lcp", "prompt_length": 4}),
    "univl-entailment-nlp": ("univl", "entailment", {"method": "nlp"}),
    "univl-classification-lc": ("univl", "classification", {"method": "lc"}),
    "swinpde-caption": ("swinpde", "caption", {}),
    "swinpde-caption-pseudo-masks": ("swinpde", "caption", {"pseudo_masks": True}),
}


@dataclass
class TaskSetup:
    task: Any
    model: Any
    batch_encoder: BatchEncoder
    examples: list
    args: MapvlTrainingArguments

    def build_collator(self, static_shapes=False):
        return self.task.build_collator(self.model.config, self.batch_encoder, self.examples, self.args, static_shapes)

    def build_pair_sampler_factory(self, static_shapes=False):
        arguments = (self.model.config, self.batch_encoder, self.examples, self.args, static_shapes)
        return self.task.build_pair_sampler_factory(*arguments)

    def get_seeded_examples(self, positions, seed=0):
        return [SeededExample(self.examples[position], position, seed) for position in positions]

    def with_arguments(self, **values):
        return replace(self, args=make_training_arguments(**values))


def make_training_arguments(**values):
    return MapvlTrainingArguments(output_dir="unused", use_cpu=True, **values)


@cache
def get_test_examples(schema):
    return (moving_scenes.generate_splits() if schema is ExampleSchema.VIDEO else scenes.generate_splits(schema))[
        "test"
    ]


@cache
def get_tokenizer():
    return build_tokenizer([example.text for example in get_test_examples(ExampleSchema.VIDEO)], for_prompts=True)


def build_task_setup(variant, **config_values):
    """Returns the setup of one of `TASK_VARIANTS`. The model has no dropout, and is in evaluation mode."""
    torch.manual_seed(0)
    model_type, name, values = TASK_VARIANTS[variant]
    task, tokenizer, args = find_task(model_type, name), get_tokenizer(), make_training_arguments()
    examples = get_test_examples(task.schema)
    values = values | task.get_config_values(examples, args) | config_values
    values |= {"task": name, "dropout": 0.0, "max_text_length": MAX_TEXT_LENGTH}
    if model_type == "map":
        text_config = SIZES | {"model_type": "bert", "vocab_size": len(tokenizer), "num_hidden_layers": 1}
        text_config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = make_tiny_map_config(text_config=text_config, **values)
        processor = MapProcessor(MapImageProcessor(32), tokenizer, MAX_TEXT_LENGTH)
    else:
        values |= get_special_token_ids(tokenizer) | {"vocab_size": len(tokenizer), "max_position_embeddings": 96}
        if model_type == "univl":
            config = make_tiny_univl_config(num_text_layers=1, **values)
            processor = UniVLProcessor(MapImageProcessor(32), tokenizer, MAX_TEXT_LENGTH)
        else:
            config = make_tiny_swinpde_config(drop_path_rate=0.0, **values)
            processor = SwinPDEProcessor(SwinPDEImageProcessor(24, num_frames=6), tokenizer, MAX_TEXT_LENGTH)
    config.update(task.derive_config_values(config, processor))
    return TaskSetup(task, perturb_weights(task.model_class(config)), BatchEncoder(processor), examples, args)
