"""What release 2's manual showed still runs, with tiny models standing in for the real ones."""

import io
import json
import re
import runpy
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import REFERENCE, ROOT, write_jsonl
from PIL import Image

from hf_plm import TrainConfig, prepare_dataset, train

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (Path(__file__).parent / "release_2.md").read_text("utf-8"), re.DOTALL)
TUTORIAL = [block for block in BLOCKS if "shapes" in block[1]]
FIRST_RUN = {"eval_share": 0.1, "training_steps": 1, "num_workers": 0}
STEPS = {
    "train": ["--training-steps", 2],
    **{name: ["--max-new-tokens", 2] for name in ("evaluate", "generate", "chat")},
}


@pytest.fixture
def files(workspace, plm_folder, monkeypatch):
    rows = []
    for number in range(40):
        Image.new("RGB", (20, 20), (number, 0, 0)).save(f"{number}.png")
        rows.append({"image": f"{number}.png", "question": "Where?", "answer": "[100,100,200,200]", "category": "a"})
    for name in ("train", "charts", "prompts"):
        write_jsonl(workspace / f"{name}.jsonl", rows[:36])
    for name in ("test", "questions"):
        write_jsonl(workspace / f"{name}.jsonl", rows[36:])
    write_jsonl(
        workspace / "pairs.jsonl", [{"image": "a.jpg", "prompt": "What?", "chosen": "A mug.", "rejected": "No."}]
    )
    Dataset.from_list([{"image": "a.jpg", "caption": "A mug."}]).to_parquet("captions.parquet")
    for folder in ("shards", "new_images"):
        Path(folder).mkdir()
    shutil.copy("a.jpg", "new_images")
    Path("a.txt").write_text("A mug.")
    with tarfile.open("shards/0.tar", "w") as shard:
        shard.add("a.jpg"), shard.add("a.txt")
    named = {name: {"annotation": "charts.jsonl", "root_dir": "."} for name in ("charts", "captions")}
    Path("datasets.yaml").write_text(json.dumps(named))
    Path("run.yaml").write_text("{model: facebook/Perception-LM-1B, data: train.jsonl, output_dir: runs/own}")
    Path("rewards.py").write_text("def is_short(completions, **columns):\n    return [1.0] * len(completions)")
    shutil.copytree(plm_folder, "facebook/Perception-LM-8B")
    shutil.copytree(REFERENCE / "meta_checkpoint", "meta_checkpoint")
    monkeypatch.setattr(sys, "stdin", io.StringIO("What moves?\n"))


@pytest.fixture
def run(files, cli, processor, monkeypatch):
    def run_block(language, code):
        if language == "python":
            exec(code, {"__name__": "__main__"})
        if language == "json":
            prepare_dataset([json.loads(code)], processor)
        for line in code.replace("\\\n", " ").splitlines() if language == "bash" else ():
            program, name, *arguments = shlex.split(line, comments=True)
            if program == "python":
                monkeypatch.setattr(sys, "argv", [name, *arguments, "--images", "20"])
                runpy.run_path(str(ROOT / name), run_name="__main__")
            else:
                cli(name, *arguments, *STEPS.get(name, ()))
                Path("answers.jsonl").unlink(missing_ok=True)  # Each line stands for itself.
                shutil.rmtree("runs/own", ignore_errors=True)

    return run_block


@pytest.mark.parametrize(("language", "code"), [one for one in BLOCKS if one not in TUTORIAL], ids=lambda one: one[:40])
def test_a_block(run, language, code):
    if re.search("(--model|convert) runs/first", code):
        train(TrainConfig(model="hf-plm-demo/model", data="train.jsonl", output_dir="runs/first", **FIRST_RUN))
    run(language, code)


@pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")  # transformers' pipeline calls it
def test_the_tutorial(run):
    for block in TUTORIAL:
        run(*block)
    assert Path("boxes.jsonl").read_text().count("\n") == 4
