"""The losses, as functions of tensors. None of them reads a tensor's value on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .gaussian import Gaussian, upcast_to_float32
from .outputs import LossCount, LossTerm, LossTerms, MatchOutput

IGNORE_INDEX = -100
# Small, because standard deviations are part of the distance, and large differences would disturb the ranking.
LOG_STD_PER_LOG_ODDS = 0.02


def sum_loss_terms(terms: LossTerms) -> Tensor:
    """Returns the weighted sum of at least one term: MAP's Eq. 14."""
    return torch.stack([term.weight * term.value for term in terms.values()]).sum()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean of `values` where `mask` is true, or 0 if it is true nowhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp_min(1)


def contrastive_loss(logits: Tensor, positive_pair_mask: Tensor) -> Tensor:
    """Eq. 6, averaged over both directions. The target of image i is text i.

    `positive_pair_mask` (images, texts) marks every true pair, and none of those counts as a negative.
    """
    targets = torch.arange(len(logits), device=logits.device)
    logits = logits.masked_fill(positive_pair_mask & (targets[:, None] != targets), -torch.inf)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def sampled_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Eq. 9: cross-entropy averaged over the mean and the samples, which are the first dimension of `logits`.

    `targets` holds a class, or a weight for each class, for each item.
    """
    return F.cross_entropy(upcast_to_float32(logits).flatten(0, 1), torch.cat([targets] * len(logits)))


def answer_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """VQA's loss. On soft scores it is binary cross-entropy, summed over answers and averaged over the rest."""
    if labels.ndim == 1 or problem_type == "single_label_classification":
        return sampled_cross_entropy(logits, labels)
    logits = upcast_to_float32(logits)
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits).expand_as(logits)) * logits.shape[-1]


def compute_token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the negative log-likelihood of each of `labels` (N,), and 0 for `IGNORE_INDEX`.

    It is averaged over the samples, if `logits` (..., N, vocab_size) has a dimension for them.
    """
    losses = F.cross_entropy(
        upcast_to_float32(logits).flatten(0, -2), labels.expand(logits.shape[:-1]).flatten(), reduction="none"
    )
    return losses.view(logits.shape[:-1]).mean(0) if logits.ndim > 2 else losses


def masked_lm_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 7: the mean of `compute_token_losses` over the tokens that have a label."""
    return masked_mean(compute_token_losses(logits, labels), labels != IGNORE_INDEX)


def itm_loss(logits: Tensor, pairs: Tensor, positive_pair_mask: Tensor) -> Tensor:
    """Eq. 9 for the `logits` (samples, pairs, 2) of `pairs` (pairs, 2)."""
    return sampled_cross_entropy(logits, positive_pair_mask[pairs[:, 0], pairs[:, 1]].long())


def compute_reranking_losses(
    output: MatchOutput, pairs: Tensor, positive_pair_mask: Tensor, itm_weight: float
) -> LossTerms:
    """Trains fusion to rank each image's own caption above its other candidates.

    Ranking leaves each image's offset free, so ITM on its first and last candidate fixes that.

    Args:
        output: with the leading dimensions (samples, images, candidates).
        pairs: (images, candidates, 2), with each image's own caption first.
    """
    image_indices, text_indices = pairs.unbind(-1)
    is_other_positive = positive_pair_mask[image_indices, text_indices] & (text_indices != image_indices)
    scores = output.scores.masked_fill(is_other_positive, -torch.inf)
    ranking = sampled_cross_entropy(scores, torch.zeros_like(text_indices[:, 0]))
    ends = slice(None, None, pairs.shape[1] - 1)
    itm = itm_loss(output.logits[:, :, ends].flatten(1, 2), pairs[:, ends].flatten(0, 1), positive_pair_mask)
    return {"ranking": LossTerm(ranking, 1.0, LossCount.PAIRS), "itm": LossTerm(itm, itm_weight, LossCount.PAIRS)}


def entropy_regulariser(gaussians: Gaussian, threshold: float, mask: Tensor | None = None) -> Tensor:
    """Eq. 10, averaged over the Gaussians that `mask` selects, by default all."""
    shortfall = F.relu(threshold - gaussians.entropy())
    return shortfall.mean() if mask is None else masked_mean(shortfall, mask)


def ambiguity_loss(
    mean_log_std: Tensor, logits: Tensor, positive_pair_mask: Tensor, log_std_delta: Tensor, is_corrupted: Tensor
) -> Tensor:
    """Trains the standard deviation to track ambiguity, which the paper's losses do not.

    A query whose `logits` (queries, candidates) put more probability on negatives should have the larger
    `mean_log_std`, and its `log_std_delta` should be positive where it `is_corrupted`. Only differences between
    standard deviations count, so Eq. 10 still holds.
    """
    error_rates = (logits.detach().softmax(1) * ~positive_pair_mask).sum(1).clamp(0, 1)
    log_odds = (mean_log_std - mean_log_std.mean()) / LOG_STD_PER_LOG_ODDS + error_rates.mean().logit(1e-4)
    order_loss = masked_mean(F.softplus(-log_std_delta / LOG_STD_PER_LOG_ODDS), is_corrupted)
    return F.binary_cross_entropy_with_logits(log_odds, error_rates.nan_to_num()) + order_loss
