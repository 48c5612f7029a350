import json
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
LLAMA3_VOCABULARY = Path(distribution("llama-models").locate_file("llama_models/llama3/tokenizer.model"))
BYTE_VOCABULARY = REFERENCE / "meta_checkpoint" / "tokenizer.model"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_jsonl(path):
    with Path(path).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def turns(*texts):
    """Alternating questions and answers, as LLaVA writes them."""
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def run_python(code, *args):
    """What a new interpreter prints last."""
    result = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]
