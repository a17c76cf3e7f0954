"""Image classification by class names: zero-shot for any model that retrieves, and fine-tuned from there for MAP."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import MapConfig, MapForImageClassification, RetrievalConfig, RetrievalPreTrainedModel
from mapvl.modeling.calibration import calibrate_logits
from mapvl.processing.class_prompts import DEFAULT_HYPOTHESIS_TEMPLATE, build_class_prompts, parse_hypothesis_templates
from mapvl.training.data.batch_encoder import TEXTS_PER_BATCH, BatchEncoder, evaluation_mode, iterate_batches
from mapvl.training.data.collators import TargetEncoder
from mapvl.training.data.examples import Example, ExampleSchema
from mapvl.training.data.masking import MaskingOptions
from mapvl.training.evaluation.calibration import PredictionRecords
from mapvl.training.evaluation.ranking import IMAGES_PER_BLOCK, Gallery, embed_images, embed_texts, match_pairs
from mapvl.training.tasks.base import EvalOptions, EvaluationResult, Task
from mapvl.training.tasks.classification import ImageClassification, compute_accuracy, list_classes
from mapvl.training.utils.errors import UsageError

if TYPE_CHECKING:
    from mapvl.training.arguments import MapvlTrainingArguments


def list_prompts(classes: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Returns the prompts of a dataset's `classes`. Underscores, as in `apple_pie`, become spaces."""
    return build_class_prompts([name.replace("_", " ") for name in classes], templates)


class ZeroShotClassification(Task[RetrievalConfig, RetrievalPreTrainedModel, PredictionRecords]):
    """Evaluates a model without a classification head: each image retrieves one of the examples' classes.

    It trains nothing, so it is not in the registry.
    """

    name = "classification"
    schema = ExampleSchema.LABEL
    evaluated_components = ("contrastive", "matching")

    def build_target_encoder(
        self, config: RetrievalConfig, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        raise TypeError("zero-shot classification has no training targets")

    def get_optional_eval_options(self, config: RetrievalConfig) -> set[str]:
        return {"hypothesis_template"}

    def predict(
        self,
        model: RetrievalPreTrainedModel,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        options: EvalOptions,
    ) -> PredictionRecords:
        classes, batch_size = list_classes(examples, "the evaluated split"), options.get_batch_size(model.device)
        prompts = list_prompts(classes, options.hypothesis_template or [DEFAULT_HYPOTHESIS_TEMPLATE])
        index_by_class = {name: index for index, name in enumerate(classes)}
        targets = torch.tensor([index_by_class[example.answers[0]] for example in examples])
        gallery, base_model = Gallery.from_examples(examples), model.base_model
        image_embeds = class_embeds = None
        if model.is_trained("contrastive"):
            image_embeds = embed_images(base_model, batch_encoder, gallery.media_files, batch_size)
            prompt_embeds = embed_texts(base_model, batch_encoder, prompts, batch_size)
            class_embeds = base_model.average_text_embeds(prompt_embeds.unflatten(0, (len(classes), -1)))

        records = []
        with batch_encoder.temporary_feature_cache(model) as encoder:
            for rows in torch.arange(len(examples)).split(IMAGES_PER_BLOCK):
                images = gallery.text_to_image_index[rows]
                if image_embeds is not None and class_embeds is not None:
                    output = model.retrieve(image_embeds[images], class_embeds, "image", options.coverage)
                else:  # Only fusion is trained, so it scores every pair.
                    pairs = torch.cartesian_prod(images, torch.arange(len(prompts)))
                    scores = match_pairs(
                        base_model, encoder, gallery.media_files, prompts, pairs, batch_size, lambda item: item.scores
                    )
                    output = calibrate_logits(scores.view(len(rows), len(classes), -1).mean(2), None, None)
                records.append(PredictionRecords.from_output(output, targets[rows]))
        return PredictionRecords.concatenate(records)

    def compute_metrics(
        self,
        model: RetrievalPreTrainedModel,
        predictions: PredictionRecords,
        examples: Sequence[Example],
        options: EvalOptions,
    ) -> EvaluationResult:
        return EvaluationResult({"examples": len(examples), "accuracy": compute_accuracy(predictions)}, predictions)


class MapImageClassification(ImageClassification[MapConfig, MapForImageClassification]):
    """Trains a linear head that starts as the zero-shot classifier."""

    def get_config_values(self, examples: Sequence[Example], args: MapvlTrainingArguments) -> dict[str, Any]:
        try:
            templates = parse_hypothesis_templates(args.hypothesis_template or DEFAULT_HYPOTHESIS_TEMPLATE)
        except ValueError as error:
            raise UsageError(f"--{error}") from None
        return super().get_config_values(examples, args) | {"hypothesis_templates": templates}

    def uses_text_states(self, config: MapConfig) -> bool:
        return False

    def initialize_head(
        self, model: MapForImageClassification, batch_encoder: BatchEncoder, examples: Sequence[Example]
    ) -> None:
        config = model.config
        classes = [config.id2label[index] for index in range(config.num_labels)]
        prompts = list_prompts(classes, config.hypothesis_templates or [DEFAULT_HYPOTHESIS_TEMPLATE])

        def encode_prompts(texts: Sequence[str]) -> Tensor:
            inputs = batch_encoder.move_to_device(batch_encoder.get_text_inputs(texts), model.device)
            return model.map.compute_gaussian(model.map.text_pde, *model.map.embed_text(**inputs)).to_coordinates()

        with evaluation_mode(model):
            batches = iterate_batches(prompts, TEXTS_PER_BATCH, "Encoding class names")
            model.initialize_classifier(torch.cat([*map(encode_prompts, batches)]).unflatten(0, (len(classes), -1)))
