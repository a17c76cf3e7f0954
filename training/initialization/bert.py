"""Converts BERT's weights to the names of mapvl's text layers."""

import re
from collections.abc import Callable

from mapvl.training.initialization.state_dict import StateDict, rename_key

BERT_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings")


def build_layer_renames(prefix: str) -> dict[str, str]:
    """Returns the renames for the BERT layers under `prefix`. Key biases stay unused, since softmax cancels them."""
    layer = rf"({prefix}\.\d+)"
    return {
        rf"{layer}\.attention": r"\1.self_attention",
        rf"{layer}\.crossattention": r"\1.cross_attention",
        rf"{layer}\.intermediate\.dense": r"\1.feed_forward.sublayer.fc1",
        rf"{layer}\.output\.dense": r"\1.feed_forward.sublayer.fc2",
        rf"{layer}\.output\.LayerNorm": r"\1.feed_forward.norm",
        r"(self_attention|cross_attention)\.self": r"\1.sublayer",
        r"(self_attention|cross_attention)\.output\.dense": r"\1.sublayer.output",
        r"(self_attention|cross_attention)\.output\.LayerNorm": r"\1.norm",
    }


def convert_bert_state_dict(
    bert: StateDict, embeddings_prefix: str, get_layer_prefix: Callable[[int], str]
) -> StateDict:
    """Renames the weights of a `BertForMaskedLM`, and adds its first token type to the position embeddings."""
    renames = build_layer_renames("layer") | {
        r"^bert\.embeddings\.word_embeddings": f"{embeddings_prefix}.word_embeddings",
        r"^bert\.embeddings\.LayerNorm": f"{embeddings_prefix}.norm",
        r"^cls\.predictions\.transform\.dense": "mlm_head.transform",
        r"^cls\.predictions\.transform\.LayerNorm": "mlm_head.norm",
        r"^cls\.predictions(\.decoder)?": "mlm_head.decoder",
    }
    weights = {
        re.sub(
            r"^bert\.encoder\.layer\.(\d+)", lambda match: get_layer_prefix(int(match[1])), rename_key(name, renames)
        ): tensor
        for name, tensor in bert.items()
    }
    positions, types = (bert[f"bert.embeddings.{table}_embeddings.weight"] for table in ("position", "token_type"))
    return weights | {f"{embeddings_prefix}.position_embeddings.weight": positions.float() + types[0].float()}


def convert_bert_for_univl(bert: StateDict, num_text_layers: int) -> StateDict:
    """The first `num_text_layers` layers become the text tower, and the rest become fusion."""

    def get_layer_prefix(index: int) -> str:
        return f"text_tower.layers.{index}" if index < num_text_layers else f"fusion.layers.{index - num_text_layers}"

    return convert_bert_state_dict(bert, "text_tower.embeddings", get_layer_prefix)


def convert_bert_for_swinpde(bert: StateDict) -> StateDict:
    return convert_bert_state_dict(bert, "embeddings", "layers.{}".format)
