"""Which image is paired with which text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .gaussian import ModelRngStream, generate_keyed_noise
from .towers import move_padding_right


def build_default_pairs(num_images: int, num_texts: int, device: torch.device) -> Tensor:
    """Pairs image i with text i, or a single image or text with each of the other side: (pairs, 2)."""
    if num_images != num_texts and 1 not in (num_images, num_texts):
        raise ValueError(
            f"cannot infer image-text pairs for num_images={num_images} and num_texts={num_texts}: the counts must be "
            "equal, or one must be 1. Pass `pairs` or `image_index`"
        )
    indices = torch.broadcast_tensors(torch.arange(num_images, device=device), torch.arange(num_texts, device=device))
    return torch.stack(indices, dim=1)


def resolve_pair_indices(
    num_images: int, num_texts: int, image_index: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the image index and the text index of each example. `image_index` gives each text's image."""
    if image_index is None:
        pairs = build_default_pairs(num_images, num_texts, device)
        return pairs[:, 0], pairs[:, 1]
    return image_index.reshape(num_texts), torch.arange(num_texts, device=device)


def infer_positive_pair_mask(images: Tensor, input_ids: Tensor | None, attention_mask: Tensor) -> Tensor:
    """Returns (images, texts), true for text i with image i and wherever either of them is repeated in the batch.

    `images` are pixel values or states. They are compared by two checksums of each channel or token.
    """
    values = images.detach().flatten(2).float()
    ramp = torch.linspace(1, 2, values.shape[2], device=values.device)
    checksums = torch.cat([values.sum(2), (values * ramp).sum(2)], dim=1)
    same_image = (checksums[:, None] == checksums).all(2) | torch.eye(len(values), device=values.device).bool()
    if input_ids is None:
        return same_image
    tokens = move_padding_right(input_ids.masked_fill(attention_mask == 0, -1), attention_mask)
    return same_image.float() @ (tokens[:, None] == tokens).all(2).float() > 0


def build_itm_pairs(positive_pair_mask: Tensor, is_random: bool = False) -> Tensor:
    """Returns the true pairs, then each image with a text that does not describe it: (2 * images, 2).

    That text is a random one, or else the next one. An image that every text describes gets a second true pair.
    """
    indices = torch.arange(len(positive_pair_mask), device=positive_pair_mask.device)
    costs = (indices - indices[:, None]) % len(indices) / len(indices)
    costs = (torch.rand_like(costs) if is_random else costs) + positive_pair_mask
    return torch.stack([indices.repeat(2), torch.cat([indices, costs.argmin(1)])], dim=1)


def sample_negative_captions(
    logits: Tensor,
    positive_pair_mask: Tensor,
    num_negatives: int,
    hardness: float,
    example_seeds: Tensor | None = None,
    anchor_image_indices: Tensor | None = None,
) -> Tensor:
    """Draws negative captions for images, without replacement and in proportion to `exp(hardness * logits)`.

    Args:
        logits, positive_pair_mask: (images, texts).
        example_seeds: (images,). Without them the global generator is used.
        anchor_image_indices: the images that get candidates, by default all.

    Returns:
        (anchors, 1 + num_negatives, 2): pairs of an image index and a text index, with the image's own caption first.
    """
    anchors = torch.arange(len(logits), device=logits.device) if anchor_image_indices is None else anchor_image_indices
    logits, num_texts = logits.detach()[anchors], logits.shape[1]
    if example_seeds is None:
        noise = torch.randn_like(logits)
    else:
        noise = generate_keyed_noise(example_seeds[anchors, None], ModelRngStream.NEGATIVES, 1, num_texts)[0].to(logits)
    gumbel_noise = -(-torch.special.log_ndtr(noise)).log()  # The top k of logits plus Gumbel noise are a draw of k.
    priorities = (hardness * logits.nan_to_num() + gumbel_noise).masked_fill(positive_pair_mask[anchors], -torch.inf)
    candidates = priorities.scatter(1, anchors[:, None], torch.inf).topk(min(1 + num_negatives, num_texts)).indices
    return torch.stack([candidates[:, :1].expand_as(candidates), candidates], dim=-1)


def concatenate_texts(*batches: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Concatenates batches of right-padded states (batch_size, length, hidden_size) and their attention masks."""
    length = max(mask.shape[1] for _, mask in batches)
    return (
        torch.cat([F.pad(states, (0, 0, 0, length - mask.shape[1])) for states, mask in batches]),
        torch.cat([F.pad(mask, (0, length - mask.shape[1])) for _, mask in batches]),
    )
