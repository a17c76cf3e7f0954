"""The base class of the processors that also decode generated tokens to text."""

import re
from typing import Any

from .processing_map import MapProcessor

# WordPiece does not record whitespace around punctuation, so it decodes to `t - shirt`, `dog ' s`, `2 : 30`, `grass .`
DETOKENIZATION_RULES = re.compile(r"(?<=\w) [-_/'] (?=\w)|(?<=\d) ?[.:] (?=\d)| [.,!?;:%]")


class GenerativeProcessor(MapProcessor):
    """Decodes with the tokenizer, and removes the spaces that WordPiece inserts around punctuation."""

    def batch_decode(self, sequences: Any, **options: Any) -> list[str]:
        return [self.decode(sequence, **options) for sequence in sequences]

    def post_process_image_text_to_text(self, sequences: Any, **options: Any) -> list[str]:
        return self.batch_decode(sequences, **options)

    def decode(self, token_ids: Any, **options: Any) -> Any:
        text = self.tokenizer.decode(token_ids, **{"clean_up_tokenization_spaces": False} | options)
        return detokenize_punctuation(text) if isinstance(text, str) else [detokenize_punctuation(row) for row in text]


def detokenize_punctuation(text: str) -> str:
    return DETOKENIZATION_RULES.sub(lambda match: match[0].strip(), text)
