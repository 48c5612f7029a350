"""Conversation → Example, and Example → tokens and pixels."""

from hf_plm.processor.processor import PLMProcessor

__all__ = ["PLMProcessor"]
