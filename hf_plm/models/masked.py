"""Masked language models, such as ESM-2 and BERT."""

import torch
from transformers import AutoModelForMaskedLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_plm.errors import UsageError
from hf_plm.hub import model_type_of
from hf_plm.models.strict import load_whole


def is_masked_model(source: str) -> bool:
    return model_type_of(source) in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def load_masked_model(source: str) -> PreTrainedModel:
    if not is_masked_model(source):
        raise UsageError(f"{source} is a {model_type_of(source)} model. Give a masked one, like ESM-2 or BERT.")
    return load_whole(AutoModelForMaskedLM, source, spare=("contact_head",), dtype=torch.float32)
