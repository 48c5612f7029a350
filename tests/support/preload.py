"""What the server in `processes.py` imports once, for all the processes that it forks."""

import gc
import os
from importlib import import_module

# With bars on, each rank that prepares the data itself shows one. From Python 3.14, any library may start the server.
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "0"
gc.disable()
for name in ("commands.train", "commands.evaluate", "trainer.trainer", "objectives.sft", "media.video", "cli"):
    import_module(f"hf_plm.{name}")
for name in ("peft", "timm", "matplotlib.figure", "transformers.models.perception_lm.processing_perception_lm"):
    import_module(name)
gc.freeze()
gc.enable()
