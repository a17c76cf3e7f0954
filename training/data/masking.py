"""Token masking for masked language modeling (MLM). An example's masks depend only on its seed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mapvl.modeling.gaussian import generate_keyed_uniform
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.training.data.sampler import DataRngStream

DEFAULT_MLM_PROBABILITY = 0.15
MASK_TOKEN_RATIO, RANDOM_TOKEN_RATIO = 0.8, 0.1


@dataclass(frozen=True)
class MaskingOptions:
    """How texts are masked.

    Attributes:
        probability: with which each token is selected for prediction.
        interval: in pre-training, one example in this many is masked.
        always_use_mask_token: replaces every selected token by `[MASK]`. Otherwise that is done for 80 % of them,
            10 % become a random token, and 10 % are unchanged.
    """

    probability: float = DEFAULT_MLM_PROBABILITY
    interval: int = 1
    always_use_mask_token: bool = False


class TokenMasker:
    """Selects and replaces tokens.

    Of a text's n tokens it selects `probability * n`, rounded up or down at random. Each token is thus selected with
    that probability, and a batch's number of targets has a bound that is close to its mean.

    Args:
        masks_end_token: whether `[SEP]` can be selected, from which a generative model learns when to stop.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: MaskingOptions, masks_end_token: bool = False
    ) -> None:
        self.options, self.mask_token_id = options, tokenizer.mask_token_id
        self.is_maskable = torch.ones(len(tokenizer), dtype=torch.bool)
        self.is_maskable[tokenizer.all_special_ids] = False
        self.replacement_ids = self.is_maskable.nonzero()[:, 0]
        if masks_end_token:
            self.is_maskable[tokenizer.sep_token_id] = True

    def count_max_targets(self, length: int) -> int:
        """Returns an upper bound on the number of tokens that are selected in a text of `length` tokens."""
        return math.ceil(self.options.probability * length)

    def __call__(self, input_ids: Tensor, seeds: Tensor, row_mask: Tensor | None = None) -> dict[str, Tensor]:
        """Returns `masked_input_ids` and `labels`. A row's result depends on neither its padding nor other rows.

        Args:
            input_ids: (batch_size, length), padded on the right.
            seeds: (batch_size,).
            row_mask: (batch_size,), the rows to mask. By default all are masked.
        """
        is_maskable = self.is_maskable[input_ids] & (True if row_mask is None else row_mask[:, None])
        # Column 0 rounds the count. Each token then has three columns, so its numbers do not depend on the length.
        uniform = generate_keyed_uniform(seeds[:, None], DataRngStream.MASK, 1 + 3 * input_ids.shape[1]).double()
        priorities, kinds, replacements = uniform[:, 1:].unflatten(1, (-1, 3)).unbind(2)
        counts = (self.options.probability * is_maskable.sum(1).double() + uniform[:, 0]).floor()
        ranks = priorities.masked_fill(~is_maskable, torch.inf).argsort(dim=1, stable=True).argsort(dim=1)
        is_selected = ranks < counts[:, None]

        is_mask_token = (kinds < MASK_TOKEN_RATIO) | self.options.always_use_mask_token
        random_ids = self.replacement_ids[(replacements * len(self.replacement_ids)).long()]
        new_ids = torch.where(kinds >= 1 - RANDOM_TOKEN_RATIO, random_ids, input_ids)
        return {
            "masked_input_ids": torch.where(
                is_selected, new_ids.masked_fill(is_mask_token, self.mask_token_id), input_ids
            ),
            "labels": input_ids.masked_fill(~is_selected, IGNORE_INDEX),
        }
