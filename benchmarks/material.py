"""Real photographs, real prose and the real vocabulary, all from installed packages."""

import re
from functools import cache
from importlib.metadata import distribution
from pydoc_data.topics import topics

import numpy as np
import skimage.data
from PIL import Image

from hf_plm import PLMTokenizer

_PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")


def photograph(index: int, size: tuple[int, int]) -> Image.Image:
    """A mosaic of a photograph at its own scale, so that a large picture has detail for JPEG to decode."""
    pixels = getattr(skimage.data, _PHOTOGRAPHS[index % len(_PHOTOGRAPHS)])()
    margins = [(0, max(wanted - has, 0)) for wanted, has in zip(size[::-1], pixels.shape, strict=False)]
    return Image.fromarray(np.pad(pixels, [*margins, (0, 0)], "symmetric")[: size[1], : size[0]])


@cache
def llama3_tokenizer() -> PLMTokenizer:
    return PLMTokenizer(str(distribution("llama-models").locate_file("llama_models/llama3/tokenizer.model")))


@cache
def _prose_ids() -> list[int]:
    """The running text of Python's language reference, without its code and tables."""
    paragraphs = (
        " ".join(part.split())
        for text in topics.values()
        for part in text.split("\n\n")
        if re.match(r"[A-Z][a-z]+ ", part)
    )
    return llama3_tokenizer().encode(" ".join(paragraphs), add_special_tokens=False)


def prose(random: np.random.Generator, tokens: int) -> str:
    start = random.integers(len(_prose_ids()) - tokens)
    return llama3_tokenizer().decode(_prose_ids()[start : start + tokens]).strip()
