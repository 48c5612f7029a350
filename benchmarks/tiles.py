"""JPEG to tiles on one thread, as in a loader worker, against transformers' image processor."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from material import photograph
from measuring import median_seconds, print_setup, require_agreement
from PIL import Image
from torchvision.io import decode_image
from transformers import PerceptionLMImageProcessor

from hf_plm.media import image_tiles
from hf_plm.media.images import normalize

CASES = (((640, 480), 4), ((640, 480), 36), ((1920, 1080), 16), ((4032, 3024), 16))


def ours(path: Path, limit: int) -> torch.Tensor:
    return image_tiles(Image.open(path), 448, limit)


def ours_as_floats(path: Path, limit: int) -> torch.Tensor:
    return normalize(ours(path, limit), [0.5] * 3, [0.5] * 3)


def peer(path: Path, processor: PerceptionLMImageProcessor, with_pillow: bool) -> torch.Tensor:
    return processor(Image.open(path) if with_pillow else decode_image(str(path)))["pixel_values"][0]


def main() -> None:
    torch.set_num_threads(1)
    print_setup("transformers", "pillow")
    print("picture     limit   ours  as floats  peer (Pillow)  peer (torchvision)  floats against the quicker")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for index, (size, limit) in enumerate(CASES):
            path = Path(folder, f"{index}.jpg")
            photograph(index, size).save(path, quality=90)
            stock = PerceptionLMImageProcessor(max_num_tiles=limit)
            levels = (ours_as_floats(path, limit) - peer(path, stock, True)).abs() * 127.5
            require_agreement(levels.max() <= 3 and levels.mean() <= 0.2, f"by up to {levels.max()} levels at {size}")
            contenders = [
                partial(ours, path, limit),
                partial(ours_as_floats, path, limit),
                partial(peer, path, stock, True),
                partial(peer, path, stock, False),
            ]
            ms = [1000 * seconds for seconds in median_seconds(dict(zip("abcd", contenders, strict=True)), 15).values()]
            ratios.append(min(ms[2:]) / ms[1])
            print(
                f"{size[0]:>4}×{size[1]:<6} {limit:>5} {ms[0]:>4.0f} ms {ms[1]:>7.0f} ms {ms[2]:>11.0f} ms "
                f"{ms[3]:>16.0f} ms {ratios[-1]:>6.2f}×"
            )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}×")


if __name__ == "__main__":
    main()
