"""Filling in masked tokens a few at a time, as MaskGIT does."""

from hf_plm.decoding.masked import masked_decode
from hf_plm.decoding.modalities import batch_to_device, batch_to_sample, sample_to_batch, unbatch
from hf_plm.decoding.schedules import (
    continue_schedule,
    cosine_schedule,
    decreasing_temp_schedule,
    linear_schedule,
    linear_temp_schedule,
    onex_temp_schedule,
)

__all__ = [
    "batch_to_device",
    "batch_to_sample",
    "continue_schedule",
    "cosine_schedule",
    "decreasing_temp_schedule",
    "linear_schedule",
    "linear_temp_schedule",
    "masked_decode",
    "onex_temp_schedule",
    "sample_to_batch",
    "unbatch",
]
