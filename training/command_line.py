"""The command line of `pretrain.py` and `finetune.py`: its parser, its help and its printed result."""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from mapvl.modeling import CONFIGS
from mapvl.training.arguments import MapvlTrainingArguments, check_option_names
from mapvl.training.engine.trainer import MapvlTrainer
from mapvl.training.recipe import parse_scalar
from mapvl.training.tasks import get_task_names
from mapvl.training.utils.errors import UsageError, UsageErrorParser, format_list

HELP_WIDTH = 120
# The options of `--help`: all of mapvl's, and the most common ones of Transformers.
OPTION_GROUPS = {
    "model": "recipe model task model_type image_tower text_tower dual_encoder drop_image_blocks",
    "data": """dataset train_split image_column text_column answer_column image_dir encoding max_train_examples shots
        held_back_share calibration_share max_bad_share image_group_size streaming shuffle_buffer center_crop
        augment""",
    "optimization": """max_steps num_train_epochs min_steps global_batch_size learning_rate tower_lr_scale
        fusion_lr_scale pde_lr_scale head_lr_scale freeze keep_best_step selection_steps never_worse seed""",
    "LoRA": "lora_rank lora_targets lora_learning_rate save_adapter",
    "tasks": """mlm_probability always_use_mask_token mlm_every itm_every degraded_share rerank_by_itm_only
        min_answer_count max_answers listed_answers wrong_image_share hypothesis_template""",
    "speed and memory": """per_device_train_batch_size per_device_eval_batch_size bf16 dataloader_num_workers
        torch_compile cache_features bf16_features feature_cache_dir""",
    "output": "output_dir overwrite card_examples push_to_hub hub_model_id public",
}
SHORT_DESCRIPTIONS = {
    "max_steps": "The number of optimizer steps.",
    "num_train_epochs": "The number of epochs, in place of --max_steps.",
    "learning_rate": "The peak learning rate, before the multipliers below.",
    "seed": "The seed of the initial weights and of the data order.",
    "output_dir": "The directory of the checkpoint. By default, runs/RECIPE or runs/RECIPE-TASK.",
    "hub_model_id": "The repository to publish to. By default, the name of --output_dir.",
}


class TrainingArgumentParser(HfArgumentParser):
    """Returns only the options that were passed, because the recipe supplies the others."""

    error = UsageErrorParser.error

    def __init__(self) -> None:
        super().__init__(MapvlTrainingArguments, add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
        self.actions = {action.dest: action for action in reversed(self._actions)}
        for action in self._actions:
            action.default = argparse.SUPPRESS
            if action.type is string_to_bool:
                action.nargs, action.const = "?", True
        self.actions["freeze"].nargs = "*"  # Transformers requires an item in every list.
        self.actions["config_overrides"].type = json.loads
        group = self.add_argument_group("config fields (docs/reference/config.md)")
        for name in sorted(set().union(*(config.get_option_names() for config in CONFIGS.values()))):
            group.add_argument(
                f"--{name}", type=parse_scalar, nargs="?", const=True, default=argparse.SUPPRESS, metavar="VALUE"
            )

    def format_short_help(self, program: str) -> str:
        """Returns the help for `OPTION_GROUPS`."""
        parser = argparse.ArgumentParser(
            usage=f"{program} [--option VALUE ...]",
            description="The recipe sets the defaults. --help-all adds Transformers' options and the config's fields.",
            add_help=False,
            formatter_class=partial(argparse.HelpFormatter, width=HELP_WIDTH, max_help_position=36),
        )
        for title, names in OPTION_GROUPS.items():
            group = parser.add_argument_group(title)
            for action in map(self.actions.__getitem__, names.split()):
                metavar = {int: "N", float: "X", string_to_bool: "BOOL"}.get(action.type, "NAME")
                description = SHORT_DESCRIPTIONS.get(action.dest, action.help)
                group.add_argument(f"--{action.dest}", metavar=metavar, nargs=action.nargs, help=description)
        return parser.format_help()

    def format_remaining_help(self) -> str:
        """Returns the help for the options that `OPTION_GROUPS` lacks."""
        for name in " ".join(OPTION_GROUPS.values()).split():
            self.actions[name].help = argparse.SUPPRESS
        return self.format_help()


def parse_training_arguments(argv: Sequence[str], pretraining: bool) -> MapvlTrainingArguments:
    """Returns the recipe's arguments, overridden by those in `argv`."""
    namespace, unknown = TrainingArgumentParser().parse_known_args(argv)
    if unknown:
        check_option_names({unknown[0].lstrip("-").partition("=")[0]: None}, "the argument --", None)
        raise UsageError(f"unexpected argument {unknown[0]}; an option starts with two dashes")
    options = vars(namespace)
    task = options.pop("task", "pretraining" if pretraining else "")
    tasks = [name for name in get_task_names() if (name == "pretraining") == pretraining]
    if task not in tasks:
        raise UsageError(f"--task must be one of {format_list(tasks)}" + (f", not {task}" if task else ""))
    if not (pretraining or options.get("model") or options.get("recipe")):
        raise UsageError("pass --model to start from a checkpoint, or --recipe to start from its towers")
    return MapvlTrainingArguments.from_recipe(task=task, **options)


def run_training_command(argv: Sequence[str], pretraining: bool) -> str | None:
    """Trains as `argv` says, and returns the text for standard output: the help, or the main process's JSON result."""
    if {"-h", "--help", "--help-all"} & set(argv):
        parser = TrainingArgumentParser()
        short_help = parser.format_short_help("mapvl pretrain" if pretraining else "mapvl finetune")
        return short_help + ("\n" + parser.format_remaining_help() if "--help-all" in argv else "")
    args = parse_training_arguments(argv, pretraining)
    logging.getLogger("mapvl").setLevel(logging.INFO if args.should_log else logging.ERROR)
    trainer = MapvlTrainer(args=args)
    trainer.train()
    return json.dumps(trainer.run_result) if args.should_save else None
