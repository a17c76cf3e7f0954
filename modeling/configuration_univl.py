"""UniVL's configuration."""

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_base import GenerativeConfig, RetrievalConfig


@strict
class UniVLConfig(RetrievalConfig, GenerativeConfig):
    """UniVL's sizes, objectives, prompt and training record. The defaults are the paper's base model."""

    model_type = "univl"
    sub_configs_defaults = {"vision_config": SubConfigSpec(AutoConfig, "vit", {"patch_size": 16})}

    image_size: int = 256
    max_text_length: int = 40
    num_text_layers: int = 6
    tie_word_embeddings: bool = True
    use_albef_preprocessing: bool = False
    projection_dim: int = 256
    causal_share: float | int = 0.5

    # VQA, classification and entailment
    method: str | None = None
    use_vocabulary_head: bool = False
    template: str | None = None
    prompt_length: int = 16
    prompt_position: str = "middle"
    closed_set: bool | None = None
    template_ids: list[list[int]] | None = None  # the tokens before the text, and those after it
    label_token_ids: list[list[int]] | None = None  # the tokens of each label, ending with [SEP]
    first_prompt_id: int = 1  # [unused0]

    minimum_values = {"num_text_layers": 0, "projection_dim": 1, "prompt_length": 1}
    unit_interval_fields = ("causal_share",)
    choices = {"method": (None, "lc", "nlp", "lcp"), "prompt_position": ("begin", "middle")}
    derived_fields = ("use_albef_preprocessing", "template_ids", "label_token_ids", "first_prompt_id")

    @property
    def num_hidden_layers(self) -> int:
        """The number of layers whose keys and values `generate` caches."""
        return self.num_text_layers + self.num_fusion_layers
