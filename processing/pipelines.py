"""The classes that `pipeline(model=..., trust_remote_code=True)` returns. Each input gets its answers, best first."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Pipeline

from .class_prompts import LABEL_PLACEHOLDER, build_class_prompts, parse_hypothesis_templates
from .prefetching import prefetch_batches

Answers = list[dict[str, Any]]

DEFAULT_BATCH_SIZE = 16
TEXTS_PER_BATCH = 256
MEDIA_KEYS = ("image", "images", "video", "videos")
TEXT_KEYS = ("text", "question", "candidate_labels")


class PipelineInput(NamedTuple):
    """One input: its images or its video at the model's size, and its texts."""

    resized_media: list[np.ndarray]
    texts: list[str]


class EncodedCandidates(NamedTuple):
    """Candidate `texts`, each in every one of `templates`.

    Attributes:
        embeds: (texts, size), if the contrastive component is trained.
        match_inputs: the states and the mask of each text's consecutive prompts, if fusion scores them.
    """

    texts: list[str]
    templates: list[str]
    embeds: Tensor | None
    match_inputs: dict[str, Tensor] | None


class MediaPipeline(Pipeline):
    """The base class. `preprocess` takes one input; `_forward` takes a batch of them and returns their answers."""

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __call__(self, inputs: Any = None, text: Any = None, **options: Any) -> Any:
        """Runs the model on one input or on many.

        Args:
            inputs: an image or a video, a dict of one and its `text`, or a list, generator or dataset of those.
            text: the text of every input that has none. It may also be passed as `question` or `candidate_labels`.
            **options: `batch_size`, `num_workers`, `precision`, `reduced_jpeg`, and the arguments of `_forward`.

        Returns:
            The answers for one input, a list of those for a list, and a generator of them for any other iterable.
        """
        inputs, text = pop_first_option(options, MEDIA_KEYS, inputs), pop_first_option(options, TEXT_KEYS, text)
        if inputs is None:
            raise ValueError("pass an image or a video")
        default_batch_size = self._batch_size or (1 if self.takes_video else DEFAULT_BATCH_SIZE)
        batch_size = options.pop("batch_size", None) or default_batch_size
        num_threads = options.pop("num_workers", None) or self._num_workers or 0
        _, forward_options, _ = self._sanitize_parameters(**options)
        if self.is_single_input(inputs):
            return self.run_batch([self.preprocess(inputs, text)], forward_options)[0]
        batches = prefetch_batches(lambda item: self.preprocess(item, text), inputs, batch_size, num_threads)
        results = (answers for batch in batches for answers in self.run_batch(batch, forward_options))
        return list(results) if isinstance(inputs, list | tuple) else results

    def is_single_input(self, inputs: Any) -> bool:
        if isinstance(inputs, list | tuple):
            return len(inputs) == self.images_per_input > 1 and not isinstance(inputs[0], Mapping | list | tuple)
        return hasattr(inputs, "ndim") or isinstance(inputs, str | bytes | Mapping) or not is_iterable(inputs)

    @property
    def images_per_input(self) -> int:
        return getattr(self.model.config, "images_per_example", 1)

    @property
    def takes_video(self) -> bool:
        return "video" in self.model.input_modalities

    def _sanitize_parameters(self, generate_kwargs: Any = None, **options: Any) -> tuple[Any, dict[str, Any], Any]:
        if "reduced_jpeg" in options:
            self.processor.image_processor.reduced_jpeg = options.pop("reduced_jpeg")
        if "precision" in options:
            self.model.with_precision(options.pop("precision"))
        for name in ("top_k", "num_captions"):
            if options.get(name) is not None and options[name] < 1:
                raise ValueError(f"{name} must be at least 1, not {options[name]}")
        return {}, options | (generate_kwargs or {}), {}

    def preprocess(self, media: Any, text: Any = None) -> PipelineInput:
        if isinstance(media, Mapping):
            text, media = pop_first_option(dict(media), TEXT_KEYS, text), pop_first_option(dict(media), MEDIA_KEYS)
            if media is None:
                raise ValueError(f"an input that is a dict needs one of the keys {', '.join(MEDIA_KEYS)}")
        texts = [] if text is None else list(text) if isinstance(text, list | tuple) else [text]
        if not all(isinstance(item, str) for item in texts):
            raise ValueError("a text must be a string")
        sources = media if isinstance(media, list | tuple) and not self.takes_video else [media]
        if len(sources) != self.images_per_input:
            raise ValueError(f"this model takes {self.images_per_input} image(s) for each input, not {len(sources)}")
        return PipelineInput([self.processor.image_processor.load_and_resize(source) for source in sources], texts)

    def run_batch(self, items: list[PipelineInput], forward_options: dict[str, Any]) -> list[Answers]:
        with self.device_placement(), torch.no_grad():
            return self.postprocess(self._forward(items, **self._forward_params | forward_options))

    def postprocess(self, answers: list[Answers]) -> list[Answers]:
        return answers

    def save_pretrained(self, save_directory: Any, **options: Any) -> None:
        """Saves the model and the processor. The built-in method omits the processor."""
        self.model.save_pretrained(save_directory, **options)
        self.processor.save_pretrained(save_directory)

    def build_pixel_inputs(self, items: Sequence[PipelineInput]) -> dict[str, Tensor]:
        image_processor = self.processor.image_processor
        pixels = image_processor.stack_pixels(media for item in items for media in item.resized_media)
        return {image_processor.pixel_input_name: image_processor.normalize_pixels(pixels.to(self.device))}

    def build_text_inputs(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return dict(self.processor(text=texts, return_tensors="pt").to(self.device))

    def build_paired_inputs(self, items: Sequence[PipelineInput], needs_text: bool) -> dict[str, Tensor]:
        if invalid_counts := [len(item.texts) for item in items if not needs_text <= len(item.texts) <= 1]:
            raise ValueError(
                f"this pipeline takes one text for each input, not {invalid_counts[0]}; pass a list of dicts"
            )
        return self.build_shared_pixel_inputs(items) | self.build_text_inputs(["".join(item.texts) for item in items])

    def build_shared_pixel_inputs(self, items: Sequence[PipelineInput]) -> dict[str, Tensor]:
        """Like `build_pixel_inputs`, but equal images share a row through `image_index`, and are encoded once."""
        if self.takes_video or self.images_per_input > 1 or len(items) == 1:
            return self.build_pixel_inputs(items)
        keys = [item.resized_media[0].tobytes() for item in items]
        item_by_key = dict(zip(keys, items, strict=True))
        index_by_key = {key: index for index, key in enumerate(item_by_key)}
        image_index = torch.tensor([[index_by_key[key]] for key in keys], device=self.device)
        return self.build_pixel_inputs(list(item_by_key.values())) | {"image_index": image_index}

    def generate_texts(
        self, items: Sequence[PipelineInput], text_key: str, num_texts: int, needs_text: bool, **options: Any
    ) -> list[Answers]:
        """Generates `num_texts` texts for each input: UniVL's best beams, or one for each of SwinPDE's samples."""
        if not self.takes_video and not options.get("do_sample"):
            num_beams = options.get("num_beams") or self.model.generation_config.num_beams or 1
            options["num_beams"] = max(num_texts, num_beams)
        inputs = self.build_paired_inputs(items, needs_text)
        output = self.model.generate(**inputs, **options, num_return_sequences=num_texts, output_confidence=True)
        columns = {
            text_key: self.processor.batch_decode(output.sequences, skip_special_tokens=True),
            "score": output.calibration_features["log_odds"].sigmoid(),
            "confidence": output.confidence,
        }
        answers = columns_to_rows(columns, range(len(output.sequences)))
        return [answers[start : start + num_texts] for start in range(0, len(answers), num_texts)]


class ImageTextMatchingPipeline(MediaPipeline):
    """Ranks the texts of each image. If ITM is trained, the best `fuse` of them also get its `match` probability.

    With `hypothesis_template`, the texts are class names, which replace its `{}`. Several templates are averaged.
    """

    # The latest candidates, since the batches of one call usually have the same texts.
    _text_cache: EncodedCandidates | None = None

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        self._text_cache = None  # The weights may have changed since the previous call.
        return super().__call__(*inputs, **options)

    def encode_candidates(self, texts: list[str], templates: list[str]) -> EncodedCandidates:
        if (cache := self._text_cache) is not None and (cache.texts, cache.templates) == (texts, templates):
            return cache
        model, inputs = self.model.base_model, self.build_text_inputs(build_class_prompts(texts, templates))
        has_embeds = model.is_trained("contrastive")
        states, embeds = [], []
        for input_ids, mask in zip(
            *(inputs[name].split(TEXTS_PER_BATCH) for name in ("input_ids", "attention_mask")), strict=True
        ):
            text_states = model.encode_text(input_ids, mask)
            if model.is_trained("matching") or not has_embeds:
                states.append(text_states)
            if has_embeds:
                embeds.append(
                    model.get_text_features(
                        attention_mask=mask, text_states=text_states, return_dict=True
                    ).pooler_output
                )
        cache = self._text_cache = EncodedCandidates(
            texts,
            templates,
            model.average_text_embeds(torch.cat(embeds).unflatten(0, (len(texts), -1))) if embeds else None,
            {"attention_mask": inputs["attention_mask"], "text_states": torch.cat(states)} if states else None,
        )
        return cache

    def _forward(
        self,
        items: list[PipelineInput],
        top_k: int | None = None,
        coverage: float = 0.9,
        fuse: int = 5,
        hypothesis_template: str | Sequence[str] = LABEL_PLACEHOLDER,
    ) -> list[Answers]:
        if not all(item.texts for item in items):
            raise ValueError("pass the texts to match, as `candidate_labels` or `text`")
        model, unique_texts = self.model.base_model, list(dict.fromkeys(text for item in items for text in item.texts))
        index_by_text = {text: index for index, text in enumerate(unique_texts)}
        candidates = self.encode_candidates(unique_texts, parse_hypothesis_templates(hypothesis_template))
        image_states = model.encode_image(**self.build_pixel_inputs(items))

        def get_text_indices(texts: Iterable[str]) -> Tensor:
            return torch.tensor([index_by_text[text] for text in texts], device=self.device)

        def match_texts(row: int, texts: Iterable[str]) -> tuple[Tensor, Tensor]:
            """Returns the ITM scores and match probabilities of `texts` with the image in `row`."""
            count = len(candidates.templates)
            prompts = (get_text_indices(texts)[:, None] * count + torch.arange(count, device=self.device)).flatten()
            pairs = torch.stack([torch.zeros_like(prompts), prompts], dim=1)
            output = model.match(image_states=image_states[row, None], **candidates.match_inputs or {}, pairs=pairs)
            return output.scores.view(-1, count).mean(1), output.logits.softmax(-1)[:, 1].view(-1, count).mean(1)

        results = []
        if candidates.embeds is None:
            for row, item in enumerate(items):
                scores, probabilities = match_texts(row, item.texts)
                columns = {"score": scores.softmax(0), "confidence": None, "in_set": None, "match": probabilities}
                results.append(rank_candidates({"label": item.texts} | columns, top_k))
            return results

        image_embeds = model.get_image_features(image_states=image_states, return_dict=True).pooler_output
        for row, item in enumerate(items):
            text_embeds = candidates.embeds[get_text_indices(item.texts)]
            prediction = model.retrieve(image_embeds[row, None], text_embeds, "image", coverage)
            columns = get_prediction_columns(prediction, 0) | {"match": None}
            answers = rank_candidates({"label": item.texts} | columns, top_k)
            if model.is_trained("matching") and (top_answers := answers[:fuse]):
                _, probabilities = match_texts(row, (answer["label"] for answer in top_answers))
                for answer, probability in zip(top_answers, probabilities.tolist(), strict=True):
                    answer["match"] = probability
            results.append(answers)
        return results


class ClassificationPipeline(MediaPipeline):
    """Ranks the labels of visual entailment, visual reasoning or image classification."""

    text_key = "label"

    def _forward(self, items: list[PipelineInput], top_k: int | None = 5, coverage: float = 0.9) -> list[Answers]:
        config = self.model.config
        needs_text = config.task != "classification"
        if not needs_text and any(item.texts for item in items):
            raise ValueError("this model chooses among the classes that it was trained on, and takes no text")
        prediction = self.model.classify(coverage, **self.build_paired_inputs(items, needs_text))
        labels = [config.id2label[index] for index in range(config.num_labels)]
        return [
            rank_candidates({self.text_key: labels} | get_prediction_columns(prediction, row), top_k)
            for row in range(len(items))
        ]


class VisualQuestionAnsweringPipeline(ClassificationPipeline):
    """Ranks the answer list, or generates answers if the checkpoint has a prompt and no closed set."""

    text_key = "answer"

    def _forward(
        self, items: list[PipelineInput], top_k: int | None = 5, coverage: float = 0.9, **options: Any
    ) -> list[Answers]:
        if getattr(self.model.config, "template_ids", None) and not self.model.config.closed_set:
            return self.generate_texts(items, self.text_key, top_k or 5, needs_text=True, **options)
        return super()._forward(items, top_k, coverage, **options)


class CaptioningPipeline(MediaPipeline):
    """Generates captions. A `text` is the prefix of the caption, and other options are those of `generate`."""

    def _forward(self, items: list[PipelineInput], num_captions: int = 1, **options: Any) -> list[Answers]:
        num_captions = options.pop("num_return_sequences", num_captions)
        self.check_num_captions(num_captions, **options)
        return self.generate_texts(items, "generated_text", num_captions, needs_text=False, **options)

    def check_num_captions(self, num_captions: int, **options: Any) -> None:
        """Raises `ValueError` if a video model cannot generate `num_captions` captions with these `options`."""
        if not self.takes_video or self.model.config.has_pde:
            return
        defaults = options.get("generation_config") or self.model.generation_config
        num_beams = options.get("num_beams", defaults.num_beams) or 1
        if num_captions > num_beams and not options.get("do_sample", defaults.do_sample):
            raise ValueError(f"num_captions {num_captions} needs a PDE for sampling, and this checkpoint has none")


def pop_first_option(options: dict[str, Any], names: Sequence[str], default: Any = None) -> Any:
    """Removes and returns the first of `names` that is in `options`."""
    return next((options.pop(name) for name in names if name in options), default)


def is_iterable(value: Any) -> bool:
    """Whether `iter` accepts `value`. PyTorch's map-style datasets define only `__getitem__`."""
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def get_prediction_columns(prediction: Any, row: int) -> dict[str, Any]:
    """Returns the per-candidate values of one row of a `CalibratedPredictionOutput`."""
    is_calibrated = prediction.confidences is not None
    return {
        "score": prediction.logits[row].softmax(0),
        "confidence": prediction.confidences[row] if is_calibrated else None,
        "in_set": prediction.prediction_set[row] if is_calibrated else None,
    }


def rank_candidates(columns: dict[str, Any], top_k: int | None) -> Answers:
    return columns_to_rows(columns, columns["score"].argsort(descending=True, stable=True)[:top_k].tolist())


def columns_to_rows(columns: dict[str, Any], rows: Iterable[int]) -> Answers:
    """Returns a dict for each of `rows`. A column is a list, a tensor, or `None` if no row has a value."""
    lists = {name: column.tolist() if isinstance(column, Tensor) else column for name, column in columns.items()}
    return [{name: column and column[row] for name, column in lists.items()} for row in rows]
