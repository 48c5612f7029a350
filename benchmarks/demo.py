"""`hf-plm demo` from start to finish, in float32 on the CPU, against release 1's. It downloads two small models."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from measuring import both_releases, print_setup

# Each release has its own name for the question whether this CPU has bf16.
_IN_FLOAT32 = """
import sys
from hf_plm.commands import demo
demo.cpu_supports = demo._cpu_has_bf16 = lambda *_: False
sys.exit(demo.run(demo.DemoConfig(output_dir=sys.argv[1])))
"""

if __name__ == "__main__":
    print_setup("transformers")
    for model in ("HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"):
        snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_DATASETS_CACHE": folder, "CUDA_VISIBLE_DEVICES": ""}
        for name, code in zip(("now", "release 1"), both_releases(Path(folder)), strict=True):
            start = time.perf_counter()
            command = [sys.executable, "-c", _IN_FLOAT32, Path(folder, name)]
            printed = subprocess.run(command, cwd=code, stdout=subprocess.PIPE, text=True, check=True).stdout
            seconds.append(time.perf_counter() - start)
            print(f"{name}: {seconds[-1]:.0f} s; {'; '.join(re.findall('Accuracy .*', printed))}", flush=True)
    print(f"{seconds[1] / seconds[0]:.2f}×")
