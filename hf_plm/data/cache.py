"""Where work is kept between runs, and under which key."""

from functools import cache
from pathlib import Path

import datasets
import xxhash


def cache_folder() -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hf_plm"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def downloads_folder() -> Path:
    return cache_folder() / "downloads"


def cache_key(*inputs: object) -> str:
    """A digest of the inputs, as they print, and of this package's code, so that no upgrade meets a stale result."""
    return xxhash.xxh3_128_hexdigest(repr((_code_digest(), *inputs)).encode())


@cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources))
