"""SwinBERT's training and decoding, built from mapvl's modules: one transformer pass over text and video together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.literal import pad_texts_to_limit
from mapvl.modeling import SwinPDEForConditionalGeneration, SwinPDEModel
from mapvl.modeling.losses import entropy_regulariser, masked_lm_loss
from mapvl.modeling.text_inputs import PackingIndex, build_text_inputs
from mapvl.training.data.batch_encoder import Batch


def run_joint_transformer(model: SwinPDEModel, video: Tensor, ids: Tensor) -> Tensor:
    """Returns the final states (B, T, D) of `ids` (B, T), given the video tokens (B, N, D).

    The text is causal, so padding on its right needs no mask.
    """
    length, text = ids.shape[1], build_text_inputs(ids, torch.ones_like(ids))
    joint = torch.cat([text.tokens.unpack(model.embeddings(text)), model.dropout(video)], dim=1)
    bias = joint.new_zeros(joint.shape[1], joint.shape[1])
    bias[:, :length] = -torch.inf
    bias[:length, :length].triu_(1)
    if model.video_mask is not None:
        bias[length:, length:] = model.video_mask.build_attention_bias()

    packing = PackingIndex(torch.ones_like(joint[..., 0], dtype=torch.bool), None)
    hidden_states = packing.pack(joint)
    for layer in model.layers:
        keys_and_values = layer.project_visual_states(packing.unpack(hidden_states))
        attended = layer.self_attention(hidden_states, packing, keys_and_values, bias[None, None])
        hidden_states = layer.feed_forward(attended)
    return packing.unpack(hidden_states)[:, :length]


def compute_literal_logits(model: SwinPDEModel, video: Tensor, ids: Tensor) -> Tensor:
    """Returns the logits of a `[MASK]` appended to `ids` (B, T), given the video tokens (B, N, D)."""
    ids = F.pad(ids, (0, 1), value=model.config.mask_token_id)
    return model.mlm_head(run_joint_transformer(model, video, ids)[:, -1])


def generate_literal_greedy(model: SwinPDEModel, pixel_values_videos: Tensor, num_new_tokens: int) -> Tensor:
    """Generates exactly `num_new_tokens` after `[CLS]`. The backbone runs once, and the transformer for each token."""
    video = model.get_video_features(pixel_values_videos).mean.to(model.dtype)
    ids = torch.full((len(video), 1), model.config.bos_token_id, device=video.device)
    for _ in range(num_new_tokens):
        logits = compute_literal_logits(model, video, ids)
        logits[:, model.config.eos_token_id] = -torch.inf
        ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], dim=1)
    return ids


def compute_literal_swinpde_loss(model: SwinPDEForConditionalGeneration, batch: Batch) -> Tensor:
    """Returns the training loss, with text padded to its limit and the vocabulary head on every text position."""
    base_model, config = model.swinpde, model.config
    _, masked_ids, _, labels = pad_texts_to_limit(config, batch)
    gaussians = base_model.get_video_features(batch["pixel_values_videos"])
    states = run_joint_transformer(base_model, gaussians.sample() if model.training else gaussians.mean, masked_ids)
    loss = masked_lm_loss(base_model.mlm_head(states).flatten(0, 1), labels.flatten())
    if base_model.video_mask is not None:
        loss = loss + config.sparsity_weight * base_model.video_mask.compute_sparsity_loss()
    return loss + config.entropy_weight * entropy_regulariser(gaussians, config.entropy_floor * config.hidden_size)
