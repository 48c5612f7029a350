"""What release 2 added to the stored formats keeps opening. Neither `format_2` nor its digest may ever change."""

import hashlib
import shutil

import pytest
from helpers import ROOT, assert_same_weights, column

from hf_plm import EvaluateConfig, evaluate

FORMAT_2 = ROOT / "tests" / "format_2"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Runs of 4 steps from format 1's `start`, as they stood after 2, beside the weights on which they ended.

    `sharded` ran on two ranks with FSDP, and `dpo` trains an adapter on the prepared `pairs`. `finished` is a whole run
    of 2 steps, and `tokens` one whose adapter has added tokens.
    """
    shutil.copytree(ROOT / "tests" / "format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True))


def test_the_stored_files_are_as_they_were_released():
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(FORMAT_2).as_posix() for path in FORMAT_2.rglob("*") if path.is_file()):
        digest.update(name.encode() + (FORMAT_2 / name).read_bytes())
    assert digest.hexdigest()[:16] == "5a8cadedf3e49ca6"


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        ("sharded", ["--no-fsdp", "--num-processes", 1, "--gradient-accumulation", 2]),
        ("dpo", []),
        ("finished", ["--training-steps", 4]),
    ],
)
def test_a_run_resumes_to_the_same_end(cli, tmp_path, run, flags):
    assert ", from step 2" in cli("train", "--config", f"{run}/train_config.yaml", "--resume", *flags)
    assert_same_weights(run, f"{run}_ended", 2e-4)
    assert column(tmp_path / run, "loss") == pytest.approx(column(tmp_path / f"{run}_ended", "loss"), rel=1e-4)


def test_a_runs_record_of_its_rows_still_notices_a_changed_image(cli):
    shutil.copy("pictures/dark/0.png", "a.png")
    assert "a.png" in cli("train", "--output-dir", "finished", "--resume", "--training-steps", 4, status=1)


def test_an_adapter_with_added_tokens_gives_the_loss_that_it_had(tmp_path):
    results = evaluate(EvaluateConfig(model="tokens/adapter", data="tokens.jsonl", precision="fp32", generate=False))
    assert results["loss"] == pytest.approx(column(tmp_path / "tokens", "eval_loss")[-1], rel=1e-4)
