"""MAP as the paper states it, built from mapvl's modules: the benchmarks' baseline and the tests' reference."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mapvl.modeling import Gaussian, MapForPreTraining, MapModel, MapvlConfig
from mapvl.modeling.gaussian import ModelRngStream
from mapvl.modeling.layers import Attention
from mapvl.modeling.losses import IGNORE_INDEX, contrastive_loss, sampled_cross_entropy, sum_loss_terms
from mapvl.modeling.outputs import LossCount, LossTerm
from mapvl.training.data.batch_encoder import Batch


@contextmanager
def use_plain_attention(model: nn.Module) -> Iterator[None]:
    """Projects every token to its query, key and value, as Eq. 2 is usually computed."""
    layers = [module for module in model.modules() if isinstance(module, Attention)]
    for layer in layers:
        layer.reorder = False
    try:
        yield
    finally:
        for layer in layers:
            layer.reorder = True


def run_full_forward(model: MapModel, pixels: Tensor, input_ids: Tensor, mask: Tensor) -> tuple[Gaussian, Gaussian]:
    """Runs both towers, fusion, and a PDE on every token of both streams."""
    rows = torch.arange(len(pixels), device=pixels.device)
    with use_plain_attention(model):
        pairs = torch.stack([rows, rows], dim=1)
        fused = model.fusion(model.embed_image(pixels), *model.embed_text(input_ids, mask), pairs)
    return model.fused_image_pde(fused.image), model.fused_text_pde(fused.text, mask)


def select_gaussian(gaussian: Gaussian, index: Tensor | tuple[slice, int]) -> Gaussian:
    return Gaussian(gaussian.mean[index], gaussian.log_std[index])


def pad_texts_to_limit(config: MapvlConfig, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `input_ids`, `masked_input_ids`, `attention_mask` and `labels`, padded to `config.max_text_length`."""
    padding, pad_id = (0, config.max_text_length - batch["input_ids"].shape[1]), config.get_text_config().pad_token_id
    ids, masked_ids = (F.pad(batch[name], padding, value=pad_id) for name in ("input_ids", "masked_input_ids"))
    return ids, masked_ids, F.pad(batch["attention_mask"], padding), F.pad(batch["labels"], padding, value=IGNORE_INDEX)


def compute_literal_loss(model: MapForPreTraining, batch: Batch) -> Tensor:
    """Runs three forward passes (III-C3), with text padded to its limit and the vocabulary head on every position.

    D-VLC's pass stops before fusion, whose output it does not use.
    """
    base_model, config, cls_index = model.map, model.config, (slice(None), 0)
    pixels, pairs, positive_pair_mask, seeds = (
        batch[name] for name in ("pixel_values", "pairs", "positive_pair_mask", "example_seeds")
    )
    ids, masked_ids, mask, labels = pad_texts_to_limit(config, batch)
    losses = {}

    # D-MLM
    _, tokens = run_full_forward(base_model, pixels, masked_ids, mask)
    all_positions = torch.ones_like(labels, dtype=torch.bool)
    row, position = all_positions.nonzero(as_tuple=True)
    samples = base_model.sample_embeddings(
        select_gaussian(tokens, all_positions), ModelRngStream.TOKEN, torch.stack([seeds[row], position], dim=1)
    )
    losses["mlm"] = sampled_cross_entropy(model.get_mlm_head()(samples), labels.flatten())

    # D-ITM
    image_indices, text_indices = pairs.T
    image, text = (
        select_gaussian(side, cls_index)
        for side in run_full_forward(base_model, pixels[image_indices], ids[text_indices], mask[text_indices])
    )
    text_samples = base_model.text_pooler(base_model.sample_embeddings(text, ModelRngStream.TEXT, seeds[pairs]))
    image_samples = base_model.image_pooler(base_model.sample_embeddings(image, ModelRngStream.IMAGE, seeds[pairs]))
    logits = base_model.itm_head(torch.cat([text_samples, image_samples], dim=-1).tanh())
    losses["itm"] = sampled_cross_entropy(logits, positive_pair_mask[image_indices, text_indices].long())

    # D-VLC
    images = select_gaussian(base_model.image_pde(base_model.embed_image(pixels)), cls_index)
    texts = select_gaussian(base_model.text_pde(*base_model.embed_text(ids, mask)), cls_index)
    mean_distances = (images.mean[:, None] - texts.mean).square().sum(-1)
    distances = mean_distances + (images.std[:, None] - texts.std).square().sum(-1)
    scores = base_model.temperature(config.distance_scale * distances + config.distance_shift)
    losses["contrastive"] = contrastive_loss(scores, positive_pair_mask)

    gaussians = [select_gaussian(tokens, labels != IGNORE_INDEX), image, text, images, texts]
    weights = {"mlm": config.mlm_weight, "itm": config.itm_weight, "contrastive": config.contrastive_weight}
    terms = {name: LossTerm(loss, weights[name]) for name, loss in losses.items()}
    return sum_loss_terms(terms | model.compute_entropy_terms("entropy", gaussians, LossCount.EXAMPLES))
