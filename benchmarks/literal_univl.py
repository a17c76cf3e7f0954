"""UniVL's pre-training as the paper states it (2.5), built from mapvl's modules: one forward pass for each loss."""

import torch.nn.functional as F
from torch import Tensor

from benchmarks.literal import pad_texts_to_limit
from mapvl.modeling import UniVLForPreTraining, UniVLModel
from mapvl.modeling.losses import contrastive_loss, masked_lm_loss
from mapvl.modeling.text_inputs import build_text_inputs
from mapvl.training.data.batch_encoder import Batch


def run_text_encoder(model: UniVLModel, input_ids: Tensor, mask: Tensor) -> Tensor:
    """Returns the states (batch_size, length, hidden_size) of every position, padding included."""
    inputs = build_text_inputs(input_ids, mask, dynamic=False)
    return inputs.tokens.unpack(model.text_tower(inputs))


def run_full_forward(
    model: UniVLModel, pixels: Tensor, input_ids: Tensor, mask: Tensor, is_causal: Tensor | bool = False
) -> Tensor:
    """Runs both towers and fusion. Returns the states (batch_size, length, hidden_size) of every position."""
    inputs = build_text_inputs(input_ids, mask, dynamic=False, is_causal=is_causal)
    visual_cache = model.build_visual_kv_cache(model.embed_image(pixels))
    return inputs.tokens.unpack(model.fusion(model.text_tower(inputs), inputs, visual_cache))


def compute_literal_univl_loss(model: UniVLForPreTraining, batch: Batch) -> Tensor:
    """Runs three forward passes, with text padded to its limit and the vocabulary head on every position."""
    base_model, config = model.univl, model.config
    pixels, positive_pair_mask = batch["pixel_values"], batch["positive_pair_mask"]
    ids, masked_ids, mask, labels = pad_texts_to_limit(config, batch)

    images = base_model.project_image_features(base_model.embed_image(pixels)).pooler_output
    texts = base_model.project_text_features(run_text_encoder(base_model, ids, mask), mask).pooler_output
    itc_loss = contrastive_loss(base_model.compute_similarity(images, texts), positive_pair_mask)

    image_indices, text_indices = batch["pairs"].T
    states = run_full_forward(base_model, pixels[image_indices], ids[text_indices], mask[text_indices])
    is_match = positive_pair_mask[image_indices, text_indices].long()
    itm_loss = F.cross_entropy(base_model.itm_head(states[:, 0]), is_match)

    states = run_full_forward(base_model, pixels, masked_ids, mask, batch["is_causal"])
    mlm_loss = masked_lm_loss(base_model.mlm_head(states).flatten(0, 1), labels.flatten())
    return config.contrastive_weight * itc_loss + config.itm_weight * itm_loss + config.mlm_weight * mlm_loss
