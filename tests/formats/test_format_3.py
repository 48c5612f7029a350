"""What release 3 added to the stored formats keeps opening. No file in `format_3` may ever change."""

import hashlib
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_weights, column, read_jsonl
from transformers import TrainingArguments

from hf_plm import EvaluateConfig, PLMProcessor, PLMTrainer, UsageError, evaluate, load_model, prepare_dataset
from hf_plm.core.annotation import Annotation, TaskDefaults

FORMAT_3 = ROOT / "tests" / "format_3"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """`classes` is a finished run on `smolvlm`, with its predictions. `stream` and `qlora` stood after 2 of 4 steps.

    Those two began on format 1's `start`, for which `labels` is prepared too.
    """
    shutil.copytree(ROOT / "tests" / "format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(shutil.copytree(FORMAT_3, tmp_path, dirs_exist_ok=True))


def test_the_stored_files_are_as_they_were_released():
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(FORMAT_3).as_posix() for path in FORMAT_3.rglob("*") if path.is_file()):
        digest.update(name.encode() + (FORMAT_3 / name).read_bytes())
    assert digest.hexdigest()[:16] == "f8fc084705c216cf"


@pytest.mark.parametrize("folder", ["classes", "classes/adapter"])
def test_a_model_remembers_its_task_and_gives_its_loss_and_answers(cli, folder, tmp_path):
    processor = PLMProcessor.from_pretrained(folder)
    assert processor.task_defaults == TaskDefaults("How bright?", kind="class", classes=("dark", "light"))
    assert (processor.tokenizer.default_system, processor.tiling) == ("Sort.", "fit")
    assert processor.stock_settings.vision_input_type == "vanilla"
    results = evaluate(EvaluateConfig(model=folder, precision="fp32", generate=False))
    assert results["loss"] == pytest.approx(column(tmp_path / "classes", "eval_loss")[-1], rel=1e-4)
    cli("generate", "--model", folder, "--data", "a.png", "--precision", "fp32", "--predictions", "again.jsonl")
    (before,), (now,) = read_jsonl("answers.jsonl"), read_jsonl("again.jsonl")
    assert now["probabilities"] == pytest.approx(before["probabilities"], abs=1e-4)


def test_predictions_are_a_baseline_and_a_finished_run_knows_its_own_files(cli, tmp_path):
    results = evaluate(EvaluateConfig(model="classes", precision="fp32", baseline="scored.jsonl"))
    assert results["baseline_choice"] == results["choice"]
    with Path("classes/README.md").open("a") as card:
        card.write("Mine.")
    cli("train", "--config", "classes/train_config.yaml", "--overwrite")
    assert Path("classes/README.md").read_text().endswith("Mine.") and not Path("classes/kept").exists()


@pytest.mark.parametrize("run", ["stream", "qlora"])
def test_a_run_resumes_to_the_same_end(cli, tmp_path, run):
    assert ", from step 2" in cli("train", "--output-dir", run, "--resume")
    assert_same_weights(run, f"{run}_ended", 2e-4)
    assert column(tmp_path / run, "loss") == pytest.approx(column(tmp_path / f"{run}_ended", "loss"), rel=1e-4)


def test_prepared_labels_are_those_of_their_rows():
    processor = PLMProcessor.from_pretrained("start")
    stored, fresh = (prepare_dataset(name, processor) for name in ("labels", "labels.jsonl"))
    assert stored[:]["input_ids"] == fresh[:]["input_ids"]
    annotations = [list(map(Annotation.from_json, rows["example_annotation"])) for rows in (stored, fresh)]
    assert annotations[0] == annotations[1]
    assert [one.kind for one in annotations[0]] == ["objects", "box", "moments", "options", "class"]


def test_plm_trainers_limits_are_still_held_to():
    processor = PLMProcessor.from_pretrained("start")
    arguments = TrainingArguments("trainer", per_device_train_batch_size=3)
    trainer = PLMTrainer(load_model("start"), arguments, processing_class=processor, train_dataset=[])
    with pytest.raises(UsageError, match=r"other batches: max_rows\D*2\D*3\."):
        trainer.train("trainer/checkpoint-1")
