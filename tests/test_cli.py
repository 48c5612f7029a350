"""The usual slips each get one clear message, and the demo runs."""

import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from helpers import SMOLLM2, command, read_jsonl, run_python

from hf_plm.cli import COMMANDS


def test_help_imports_nothing_slow():
    code = "import sys; from hf_plm.cli import main; main(['--help'])\n"
    code += "print({'torch', 'transformers', 'datasets', 'numpy'} & set(sys.modules))"
    assert run_python(code) == "set()"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(cli, capsys, name):
    with pytest.raises(SystemExit):
        cli(name, "--help")
    assert f"usage: hf-plm {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "no/such.jsonl"], "no/such.jsonl: there is no such file or folder. Check the path."),
        (["--model", "/no/such/model"], "/no/such/model is neither a folder nor a Hub model"),
        (["--learnig-rate", "1"], "no option --learnig-rate. Did you mean --learning-rate?"),
        (["--config", "{epoch: 2}"], "unknown key 'epoch'. Did you mean epochs?"),
        (["--config", "b16"], "neither a file nor one of the shipped ones: b16_cifar10, "),
        (["--config", "{a: [}"], "is not valid YAML"),
        (["--epochs", "two"], "epochs is 'two'. It must be a number."),
        (["--max-tokens", "0"], "max_tokens is 0. It must be at least 1."),
        (["--max-tokens", "100"], "Raise max_tokens to"),
        (["--freeze", "tower"], "freeze is 'tower'. Use one of: vision, projector, language."),
        (["--freeze", "vision", "projector", "language"], "nothing to train"),
        (["--mixup", "0.2"], "mixup does not apply to the task conversation"),
        (["--tokenizer", SMOLLM2], "the tokenizer belongs to another model"),
        (["--tile-size", "112"], "cannot take tile_size 112"),
        (["--tile-size", "100"], "multiple of the patch size, 14"),
        (["--report-to", "nowhere"], "nowhere, which is no installed tracker"),
        (["--eval-split", "test"], "has no splits, so none named 'test'"),
        (["--lora-rank", "2", "--vision-learning-rate", "1"], "keeps that part fixed"),
        (["--streaming", "--training-steps", "1", "--max-tokens", "500"], "Raise it to 1024"),
        (["--streaming"], "Set training_steps"),
        (["--seed"], "expected one argument"),
    ],
)
def test_a_slip_gets_one_line_and_leaves_no_run(cli, plm_folder, data_file, tmp_path, flags, message):
    settings = {"--model": plm_folder, "--data": data_file, "--output-dir": tmp_path / "run"}
    printed = cli(
        "train", *(word for pair in settings.items() if pair[0] != flags[0] for word in pair), *flags, status=1
    )
    assert message in printed.splitlines()[-1]
    assert "Step: " not in printed
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_missing_pieces(cli, data_file):
    assert "Did you mean train?" in cli("trian", status=1)
    assert "model is not set. Give --model" in cli("train", "--data", data_file, status=1)


def test_a_gated_model_without_a_login(data_file, tmp_path):
    class GatedHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "",
        }
        result = subprocess.run(
            command("check", data_file, "--model", "facebook/Perception-LM-1B"),
            capture_output=True,
            text=True,
            env=environment,
        )
        hub.shutdown()
    assert result.returncode == 1
    assert result.stderr == (
        "Error: facebook/Perception-LM-1B is gated. "
        "Accept its licence at https://huggingface.co/facebook/Perception-LM-1B, then run `hf auth login`.\n"
    )


def test_the_demo_with_tiny_models(cli, parts, tmp_path):
    arguments = [
        "demo",
        "--model",
        parts / "llama",
        "--vision-model",
        parts / "vit",
        "--training-steps",
        2,
        "--output-dir",
    ]
    printed = cli(*arguments, tmp_path / "demo")
    assert "\nAccuracy before: 0%\n" in printed
    assert "\nAccuracy after: " in printed
    assert "hf-plm generate --model" in printed.partition("Next, try:")[2]
    assert [len(read_jsonl(tmp_path / f"demo/data/{split}.jsonl")) for split in ("train", "test")] == [1800, 200]
    assert "Zalando" in (tmp_path / "demo/data/LICENSE.txt").read_text()
    assert "already exists" in cli(*arguments, tmp_path, status=1)


def test_the_demo_says_what_to_download(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    printed = cli("demo", "--output-dir", tmp_path / "demo", status=1)
    assert f"hf download {SMOLLM2} --local-dir SmolLM2-135M-Instruct" in printed
    assert "hf download facebook/dinov2-small" in printed
