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


def peer(path: Path, processor: PerceptionLMImageProcessor, with_pillow: bool, as_floats: bool = True) -> torch.Tensor:
    picture = Image.open(path) if with_pillow else decode_image(str(path))
    return processor(picture, do_rescale=as_floats, do_normalize=as_floats)["pixel_values"][0]


def main() -> None:
    torch.set_num_threads(1)
    print_setup("transformers", "pillow")
    ratios: dict[str, list[float]] = {"uint8": [], "float32": []}
    with tempfile.TemporaryDirectory() as folder:
        for index, (size, limit) in enumerate(CASES):
            path = Path(folder, f"{index}.jpg")
            photograph(index, size).save(path, quality=90)
            stock = PerceptionLMImageProcessor(max_num_tiles=limit)
            levels = (ours_as_floats(path, limit) - peer(path, stock, True)).abs() * 127.5
            require_agreement(levels.max() <= 3 and levels.mean() <= 0.2, f"by up to {levels.max()} levels at {size}")
            for dtype, cut in zip(ratios, (ours, ours_as_floats), strict=True):
                peers = {
                    decoder: partial(peer, path, stock, decoder == "Pillow", dtype != "uint8")
                    for decoder in ("Pillow", "torchvision")
                }
                own, *others = median_seconds({"ours": partial(cut, path, limit), **peers}, 15).values()
                best = min(others)
                ratios[dtype].append(best / own)
                times = f"{1000 * own:.0f} ms against {1000 * best:.0f}"
                print(f"{size[0]}×{size[1]}, {limit} tiles, {dtype}: {times}, {best / own:.2f}×")
    for dtype, own_ratios in ratios.items():
        print(f"Geometric mean, {dtype}: {statistics.geometric_mean(own_ratios):.2f}×")


if __name__ == "__main__":
    main()
