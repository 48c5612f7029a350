"""A task that cannot be done without looking: the colour of a picture, among three."""

import numpy as np
from helpers import write_jsonl
from PIL import Image

COLOURS = {"r": (200, 40, 40), "g": (40, 200, 40), "b": (40, 40, 200)}


def colour_rows(folder, name, count):
    """Each picture is its colour with noise, and is new."""
    random, rows = np.random.default_rng(list(name.encode())), []
    for index in range(count):
        answer = list(COLOURS)[index % 3]
        pixels = np.add(COLOURS[answer], random.integers(-40, 40, (8, 8, 3))).astype(np.uint8)
        Image.fromarray(pixels).save(path := folder / f"{name}-{index}.png")
        rows.append({"image": str(path), "question": "Colour?", "system": "", "answer": answer})
    return rows


def colour_file(folder, name, count, change=lambda index, row: row):
    rows = colour_rows(folder, name, count)
    return write_jsonl(folder / f"{name}.jsonl", [change(index, row) for index, row in enumerate(rows)])
