"""Train Meta's Perception Language Model with Hugging Face's libraries.

Names are imported on first use, so that the command line starts quickly and the tokenizer loads no video or model code.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from hf_plm.errors import DataError, UsageError
    from hf_plm.tokenizer import Llama3Tokenizer, PLMTokenizedSample, PLMTokenizer, build_tokenizer

__version__ = "1.0.0"

_MODULES = {
    "DataError": "errors",
    "UsageError": "errors",
    "Llama3Tokenizer": "tokenizer",
    "PLMTokenizedSample": "tokenizer",
    "PLMTokenizer": "tokenizer",
    "build_tokenizer": "tokenizer",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"hf_plm.{_MODULES[name]}"), name)
    if name in ("media", "decoding", "testing"):
        return import_module(f"hf_plm.{name}")
    raise AttributeError(f"module 'hf_plm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_post_import_hook(
    lambda _: import_module("hf_plm.tokenizer.auto"), "transformers.models.auto.tokenization_auto"
)
