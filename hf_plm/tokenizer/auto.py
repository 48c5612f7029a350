"""Importing this module lets `AutoTokenizer` find our classes by their saved names."""

from transformers import PreTrainedConfig
from transformers.models.auto.tokenization_auto import AutoTokenizer

from hf_plm.tokenizer import Llama3Tokenizer, PLMTokenizer


class _NoModelConfig(PreTrainedConfig):
    """Registering needs a config class; a real one would take that model's tokenizer from other users."""


for _tokenizer_class in (Llama3Tokenizer, PLMTokenizer):
    AutoTokenizer.register(_NoModelConfig, _tokenizer_class, exist_ok=True)
