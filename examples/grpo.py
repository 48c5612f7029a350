"""GRPO from a briefly trained demo model: an answer earns a reward if it names the image.

hf-plm demo --training-steps 40
python examples/grpo.py hf-plm-demo
"""

import argparse
from pathlib import Path

from hf_plm import TrainConfig, train

parser = argparse.ArgumentParser()
parser.add_argument("demo", type=Path, help="the folder that the demo wrote")
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

config = TrainConfig(
    model=options.demo / "model",
    data=options.demo / "data/train.jsonl",
    eval_data=options.demo / "data/test.jsonl",
    output_dir=options.demo / "grpo",
    objective="grpo",
    rewards=["exact_match"],
    num_generations=8,
    temperature=0.6,  # At 1, this model is so seldom right that most groups give no signal.
    max_new_tokens=5,
    generation_batch_size=64,
    freeze=["vision", "language"],
    share_prefix=True,
    micro_batch_size=8,
    training_steps=options.steps,
    learning_rate=1e-4,
    log_every=10,
)
if __name__ == "__main__":  # On macOS and Windows, each loader worker imports this file.
    train(config)
