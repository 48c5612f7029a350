"""DPO and GRPO steps with LoRA at PLM-1B's widths, against TRL, on pictures of 5 tiles and answers of 32 tokens."""

import argparse
import json
import math
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from contenders import ON_GPU, Outcome, Workload, ours, stock_arguments, stock_lora, stock_model, timed
from datasets import Dataset
from material import picture_file, prose
from measuring import in_own_process, print_setup, require_agreement
from PIL import Image
from shapes import write_model
from transformers import AutoProcessor

ANSWER_TOKENS, SAMPLES = 32, 8


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that differs within nearly every group, so that no update is left out."""
    return [sum(ids) % 100 for ids in completion_ids]


def write_rows(objective: str, count: int, share: float, folder: Path) -> Path:
    random, rows = np.random.default_rng(0), []
    for index in range(count):
        row = {
            "image": picture_file(folder, index, 2, 2),
            "prompt": [{"role": "user", "content": prose(random, 12, share)}],
        }
        for side in ("chosen", "rejected") if objective == "dpo" else ():
            row[side] = [{"role": "assistant", "content": prose(random, ANSWER_TOKENS, share)}]
        rows.append(row)
    (path := folder / f"{objective}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def trl(objective: str, work: Workload, passes: int, at_once: int, checkpointing: bool) -> Outcome:
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

    rows = [json.loads(line) for line in work.data.read_text().splitlines()]
    dataset = Dataset.from_list([row | {"image": Image.open(row["image"])} for row in rows])
    given = {
        "train_dataset": dataset,
        "processing_class": AutoProcessor.from_pretrained(work.model),
        "peft_config": stock_lora(),
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = stock_arguments(work, folder, passes, at_once, checkpointing) | {
            "gradient_checkpointing": checkpointing
        }
        if objective == "dpo":
            return timed(DPOTrainer(stock_model(work), args=DPOConfig(**arguments, max_length=None), **given))
        sampling = {"num_generations": SAMPLES, "max_completion_length": ANSWER_TOKENS}
        sampling["generation_kwargs"] = {
            "use_cache": True,
            "suppress_tokens": [given["processing_class"].image_token_id],
        }
        return timed(GRPOTrainer(stock_model(work), varied, GRPOConfig(**arguments, **sampling), **given))


def compare(objective: str, options: argparse.Namespace, folder: Path) -> None:
    data = write_rows(objective, options.steps, options.depth, folder)
    work = Workload(folder / "model", data, 1 if objective == "dpo" else SAMPLES)
    settings = {"objective": objective, "micro_batch_size": 1}
    peers = {"TRL": (1, False), "TRL, checkpointing": (1, True)}
    if objective == "grpo":
        settings |= {"rewards": [varied], "num_generations": SAMPLES, "max_new_tokens": ANSWER_TOKENS}
        peers = {"TRL, a sample at a time": (1, False)} | (
            {"TRL, all at once, checkpointing": (SAMPLES, True)} if ON_GPU else {}
        )
    # Each run is a first pass: in a second, we would have the reference's log-probabilities already.
    runs = {name: [] for name in ("train", *peers)}
    for _ in range(options.rounds):
        runs["train"].append(in_own_process(ours, work, 1, settings))
        for name, (at_once, checkpointing) in peers.items():
            runs[name].append(in_own_process(trl, objective, work, 1, at_once, checkpointing))
    print(f"{objective}: {options.depth:g} of the depth and vocabulary, medians of {options.rounds}")
    seconds = {name: statistics.median(one.seconds[0] for one in own) / options.steps for name, own in runs.items()}
    for name, own in runs.items():
        if objective == "dpo":  # The tests compare both objectives' gradients with TRL's.
            require_agreement(math.isclose(own[0].loss, math.log(2), rel_tol=1e-2), f"{name} starts at {own[0].loss}")
        ratio = f", train is {seconds[name] / seconds['train']:.2f}×" if name != "train" else ""
        print(
            f"  {name:<32} {seconds[name]:>7.2f} s a step, {max(one.peak_gib for one in own):.1f} GiB{ratio}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", default=["dpo", "grpo"])
    parser.add_argument(
        "--depth", type=float, default=1 if ON_GPU else 0.125, help="the share of layers and vocabulary"
    )
    parser.add_argument("--steps", type=int, default=16 if ON_GPU else 1, help="each of one pair or prompt")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_setup("transformers", "peft", "trl")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = folder
        write_model(Path(folder, "model"), "1B", options.depth, options.depth, max_tiles=4)
        for objective in options.objectives:
            compare(objective, options, Path(folder))


if __name__ == "__main__":
    main()
