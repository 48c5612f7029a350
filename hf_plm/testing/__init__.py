"""Helpers for tests, yours and ours. The library itself never imports them."""

from hf_plm.testing.logs import extract_global_steps_from_log, extract_step_metrics
from hf_plm.testing.microbatches import get_random_microbatch, masked_token_loss
from hf_plm.testing.tiny import tiny_model, tiny_tokenizer

__all__ = [
    "extract_global_steps_from_log",
    "extract_step_metrics",
    "get_random_microbatch",
    "masked_token_loss",
    "tiny_model",
    "tiny_tokenizer",
]
