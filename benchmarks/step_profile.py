"""Where a LoRA step's time goes, on one row of 5 tiles at PLM-1B's widths, in float32 on the CPU."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from material import picture_file, prose
from measuring import print_setup
from shapes import write_model

from hf_plm import PLMCollator, PLMProcessor, TrainConfig, load_model
from hf_plm.models.attention import use_packed_attention
from hf_plm.training.lora import add_lora
from hf_plm.training.loss import next_token_loss

DEPTH = 0.125


def kind_of(operator: str) -> str:
    if "attention" in operator:
        return "attention"
    return "matrix products" if operator.rstrip("_").endswith(("mm", "convolution")) else "element-wise work and copies"


if __name__ == "__main__":
    print_setup("transformers", "peft")
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        write_model(folder, "1B", DEPTH, DEPTH, tiling="fit")
        row = {
            "image": picture_file(folder, 0, 2, 2),
            "question": prose(random, 12, DEPTH),
            "answer": prose(random, 90, DEPTH),
        }
        model, batch = load_model(folder), PLMCollator(PLMProcessor.from_pretrained(folder), packing=True).pack([row])
    with use_packed_attention(model):
        adapted = add_lora(model, TrainConfig(lora_rank=16), None, [])
        next_token_loss(adapted, batch).loss_sum.backward()
        before = os.times()
        with torch.profiler.profile() as profile:
            next_token_loss(adapted, batch).loss_sum.backward()
        user, system = (after - start for after, start in zip(os.times()[:2], before, strict=False))
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        times[kind_of(event.key)] += event.self_cpu_time_total
    for kind, time in times.most_common():
        print(f"{time / times.total():4.0%}  {kind}")
    print(f"{system / (user + system):4.0%}  of all that is in the operating system")
