"""Text and conversations to token ids."""

from hf_plm.tokenizer.llama3 import Llama3Tokenizer
from hf_plm.tokenizer.plm import PLMTokenizedSample, PLMTokenizer, build_tokenizer

__all__ = ["Llama3Tokenizer", "PLMTokenizedSample", "PLMTokenizer", "build_tokenizer"]
