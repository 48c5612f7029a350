"""`prepare_dataset` in one process, against bare tiktoken on the same text."""

import json
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
from material import llama3_tokenizer, photograph, prose
from measuring import median_seconds, print_setup, require_agreement
from PIL import Image

from hf_plm import PLMProcessor, prepare_dataset, read_conversations

ROWS, PICTURES = 10_000, 2000


def main() -> None:
    print_setup("tiktoken", "datasets")
    datasets.disable_caching()
    datasets.disable_progress_bars()
    random, processor = np.random.default_rng(0), PLMProcessor(llama3_tokenizer(), max_tiles=16)
    # Two exchanges: with the system text and the headers, about 300 tokens.
    chats = [
        [{"from": role, "value": prose(random, tokens)} for role, tokens in [("human", 20), ("gpt", 100)] * 2]
        for _ in range(ROWS)
    ]
    encode = processor.tokenizer.vocabulary.encoding.encode_ordinary

    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder, "cache")
        paths = [Path(folder, f"{index % PICTURES}.jpg") for index in range(ROWS)]  # no repeat within a batch
        photograph(0, (640, 480)).save(paths[0])
        for path in paths[1:PICTURES]:
            path.write_bytes(paths[0].read_bytes())
        prepare = {}
        for name, pictures in (("text", [None] * ROWS), ("image", paths)):
            rows = (
                {"conversations": chat, "image": path and path.name} for chat, path in zip(chats, pictures, strict=True)
            )
            Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            prepare[name] = partial(prepare_dataset, read_conversations(Path(folder, f"{name}.jsonl")), processor, 1)

        examples = prepare["text"]()
        expected = processor.tokenizer.apply_chat_template(
            [
                {"role": role, "content": turn["value"]}
                for role, turn in zip(["user", "assistant"] * 2, chats[0], strict=True)
            ]
        )
        require_agreement(examples[0]["input_ids"] == expected["input_ids"], "the ids are not the chat template's")
        seconds = median_seconds(
            {
                "bare tiktoken, on the messages alone": lambda: [
                    encode(turn["value"]) for chat in chats for turn in chat
                ],
                "prepare_dataset, text rows": prepare["text"],
                "prepare_dataset, image rows": prepare["image"],
                "Pillow reading those headers": lambda: [Image.open(path).close() for path in paths],
            },
            rounds=5,
        )
        print(f"{ROWS:,} conversations of {np.mean(examples['length']):.0f} tokens")
    floor = next(iter(seconds.values()))
    for name, value in seconds.items():
        print(f"{name:<38} {1e6 * value / ROWS:>5.0f} µs a row  {value / floor:.2f}×")


if __name__ == "__main__":
    main()
