"""Tokenizers for new models: a text tower's own, or one built from the training texts."""

import string
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerBase

from mapvl.training.data.synthetic import scenes
from mapvl.training.utils.errors import UsageError

MAX_WORDS = 8000
PROMPT_TOKENS = [f"[unused{index}]" for index in range(32)]


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if None in (tokenizer.mask_token_id, tokenizer.cls_token_id, tokenizer.pad_token_id):
        raise UsageError(f"--text_tower {name} is not BERT-like: it lacks a [CLS], [MASK] or [PAD]")
    return tokenizer


def get_special_token_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """Returns the config fields that a generative model derives from its tokenizer."""
    return {
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.cls_token_id,
        "eos_token_id": tokenizer.sep_token_id,
        "mask_token_id": tokenizer.mask_token_id,
    }


def build_tokenizer(texts: Iterable[str], for_prompts: bool = False) -> PreTrainedTokenizerBase:
    """Builds a WordPiece tokenizer of the most frequent words and single characters, deterministically.

    Args:
        for_prompts: whether to add the tokens that UniVL's templates and learned prompts need.
    """
    backend = BertTokenizer().backend_tokenizer
    word_counts = Counter(
        word
        for text in chain(texts, scenes.list_texts(with_answers=for_prompts))
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))
    )
    characters = sorted({*string.ascii_lowercase, *string.digits, *"".join(word_counts)})
    frequent_words = sorted(word for word, _ in word_counts.most_common(MAX_WORDS))
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *characters,
        *(f"##{character}" for character in characters),
        *frequent_words,
    ]
    if for_prompts:
        tokens += [*string.punctuation, "answer", "photo", "relationship", *PROMPT_TOKENS]
    return BertTokenizer(vocab={token: index for index, token in enumerate(dict.fromkeys(tokens))})
