"""LoRA adapters and their bases, and a model that the caller lends to a run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_plm import UsageError, load_model, train
from hf_plm.testing import tiny_model

LORA = {"lora_rank": 2, "training_steps": 2, "save_every": 1}


def test_a_changed_or_missing_base_is_refused(config, plm_folder, tmp_path):
    base = shutil.copytree(plm_folder, tmp_path / "start")
    run = train(config(model=base, **LORA)).output_dir
    assert load_model(run, subfolder="adapter", dtype="bfloat16").dtype == torch.bfloat16
    shutil.copy(run / "model.safetensors", base)
    with pytest.raises(UsageError, match="has other weights than when the adapter"):
        load_model(run / "adapter")
    shutil.rmtree(base)
    with pytest.raises(UsageError, match=r"an adapter for the model .*start', which is not there"):
        load_model(run / "adapter")


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_lacks_a_tensor_is_refused(config):
    run = train(config(**LORA)).output_dir
    path = run / "checkpoint-2/adapter_model.safetensors"
    save_file({name: one for name, one in load_file(path).items() if "0.mlp.up_proj.lora_B" not in name}, path)
    (run / "training_state.json").unlink()
    with pytest.raises(UsageError, match="1 missing"):
        load_model(path.parent)
    with pytest.raises(UsageError, match="1 missing"):
        train(config(**LORA, resume=True))


def test_the_merged_model_stops_where_an_answer_ends(config, plm_folder, processor, tmp_path):
    base = shutil.copytree(plm_folder, tmp_path / "start")
    (base / "generation_config.json").write_text('{"eos_token_id": 1}')
    run = train(config(model=base, **LORA)).output_dir
    assert json.loads((run / "generation_config.json").read_text())["eos_token_id"] == processor.stop_tokens


def test_the_base_of_a_run_that_saved_nothing_is_not_kept(config):
    first, processor = tiny_model(seed=1)
    with pytest.raises(UsageError, match="At step"):
        train(config(lora_rank=2, training_steps=9, learning_rate=1e30), model=first, processor=processor)
    second, _ = tiny_model(seed=2)
    run = train(config(**LORA, resume=True), model=second, processor=processor).output_dir
    torch.testing.assert_close(load_model(run).state_dict(), second.state_dict())


@pytest.mark.parametrize("options", [{"freeze": ["vision", "language"], "training_steps": 2}, LORA])
def test_a_lent_model_comes_back_trained_and_frozen_as_it_was(config, plm_folder, processor, options):
    for _ in range(2):  # The second time, the run is found finished.
        model = load_model(plm_folder)
        model.model.language_model.norm.requires_grad_(False)
        before = {name: one.requires_grad for name, one in model.named_parameters()}
        run = train(config(**options, resume=True), model=model, processor=processor).output_dir
        assert {name: one.requires_grad for name, one in model.named_parameters()} == before
        torch.testing.assert_close(model.state_dict(), load_model(run).state_dict())
