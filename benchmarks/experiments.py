"""The rows of the papers' tables, as options of `MapvlTrainingArguments.from_recipe`."""

from dataclasses import dataclass, field
from typing import Any

Options = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    """One row of a table.

    Attributes:
        model_options: apply when the model is created: at pre-training if `pretrained`, and otherwise at fine-tuning.
        finetune_options: apply when it is fine-tuned for a task with labels.
    """

    name: str
    model_options: Options = field(default_factory=dict)
    pretrained: bool = True
    finetune_options: Options = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment:
    """One table. `metrics` names what to report for each task; those of `pretraining` precede any fine-tuning."""

    variants: list[Variant]
    metrics: dict[str, tuple[str, ...]]


def select_accuracy(*tasks: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(tasks, ("accuracy",))


def build_method_variants(options_by_suffix: dict[str, Options]) -> list[Variant]:
    """Returns a row for each of UniVL's three methods under each set of options."""
    return [
        Variant(f"{method.upper()}{suffix}", finetune_options={"method": method} | options)
        for suffix, options in options_by_suffix.items()
        for method in ("lc", "nlp", "lcp")
    ]


def build_frozen_variant(method: str, *trained_encoders: str) -> Variant:
    """Returns a row in which every encoder but `trained_encoders` is frozen."""
    frozen_groups = [group for name, group in ENCODER_GROUPS.items() if name not in trained_encoders]
    name = f"{method.upper()}, {' and '.join(trained_encoders)}"
    return Variant(name, finetune_options={"method": method, "freeze": frozen_groups})


ENCODER_GROUPS = {"VE": "image_tower", "TE": "text_tower", "ME": "fusion"}
MAP_METRICS = select_accuracy("vqa", "entailment", "reasoning")
# The paper's answer list excludes 2 % of VQAv2's answers. On small data a longer list would exclude too few to score.
ANSWER_LIST_OPTIONS = {"listed_answers": 100}
ANSWER_LIST_METRICS: dict[str, tuple[str, ...]] = {"vqa": ("listed_accuracy", "unlisted_accuracy", "accuracy")}

MAP_EXPERIMENTS = {
    "7": Experiment(
        [
            Variant("no pre-training, no PDE", {"pde_variant": "none"}, pretrained=False),
            Variant("no pre-training, PDE", {"pde_variant": "softmax"}, pretrained=False),
            Variant("MLM and ITM, no PDE", {"pde_variant": "none", "contrastive_weight": 0}),
            Variant("D-MLM and D-ITM, PDE", {"pde_variant": "softmax", "contrastive_weight": 0}),
        ],
        MAP_METRICS,
    ),
    "8": Experiment(
        [
            Variant(name, {"pde_variant": name}, pretrained=False)
            for name in ("mlp", "relu", "relu2", "sigmoid", "softmax")
        ],
        MAP_METRICS,
    ),
    "9": Experiment(
        [
            Variant("no pre-training", pretrained=False),
            Variant("D-MLM, D-ITM", {"contrastive_weight": 0}),
            Variant("D-MLM, D-VLC", {"itm_weight": 0}),
            Variant("D-ITM, D-VLC", {"mlm_weight": 0}),
            Variant("D-MLM, D-ITM, D-VLC"),
        ],
        MAP_METRICS,
    ),
    "10": Experiment(
        [
            Variant(
                f"{depth} layers, {'' if pretrained else 'not '}pre-trained", {"num_fusion_layers": depth}, pretrained
            )
            for pretrained in (False, True)
            for depth in (2, 4, 6, 8)
        ],
        MAP_METRICS,
    ),
}

UNIVL_EXPERIMENTS = {
    "3": Experiment(build_method_variants({"": ANSWER_LIST_OPTIONS}), ANSWER_LIST_METRICS),
    "4": Experiment(
        build_method_variants(
            {f", {n} examples": ANSWER_LIST_OPTIONS | {"max_train_examples": n} for n in (250, 1000, 4000, 22000)}
        ),
        ANSWER_LIST_METRICS,
    ),
    "figure-2": Experiment(
        build_method_variants({f", {n} of each class": {"shots": n} for n in (1, 2, 4, 8, 16)}),
        select_accuracy("classification"),
    ),
    "6": Experiment(
        [
            build_frozen_variant("lc", "VE"),
            build_frozen_variant("nlp", "VE"),
            *(build_frozen_variant("lcp", *names) for names in (["VE"], ["TE"], ["ME"], ["VE", "TE"], ["VE", "ME"])),
        ],
        select_accuracy("classification"),
    ),
    "7": Experiment(
        [
            *build_method_variants({"": {"closed_set": False}}),
            *build_method_variants({" (1 in 3)": {"closed_set": True}})[1:],
        ],
        select_accuracy("entailment"),
    ),
    "8": Experiment(
        [
            Variant(f"causal share {probability}", {"causal_share": probability}, finetune_options={"method": "lc"})
            for probability in (0.0, 0.33, 0.66, 1.0)
        ],
        {"pretraining": ("ir_r1", "tr_r1"), "caption": ("bleu4", "cider")}
        | select_accuracy("entailment", "classification"),
    ),
    "9": Experiment(
        [
            Variant(
                f"{length}, {position}",
                finetune_options={"method": "lcp", "prompt_length": length, "prompt_position": position},
            )
            for position in ("begin", "middle")
            for length in (1, 4, 8, 16, 32)
        ],
        select_accuracy("vqa", "entailment", "classification"),
    ),
}

EXPERIMENTS = {"map": MAP_EXPERIMENTS, "univl": UNIVL_EXPERIMENTS}
