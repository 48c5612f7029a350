"""Dtypes, 4-bit weights and the 8-bit optimizer: what is held, and what is saved."""

import json
import shutil

import pytest
import torch
from bitsandbytes import matmul_4bit
from bitsandbytes.functional import quantize_4bit
from bitsandbytes.nn import Linear4bit
from helpers import assert_same_weights, read_jsonl, weights_in
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from hf_plm import EvaluateConfig, PLMCollator, UsageError, evaluate, load_model, train
from hf_plm.models import devices as precision
from hf_plm.models import save
from hf_plm.models.placement import ModelSetup


@pytest.fixture(scope="module")
def bf16_folder(plm_folder, processor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    load_model(plm_folder, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture
def held(monkeypatch):
    """For each model that is put on its device: its weights' dtypes, as loaded and as placed, and its 4-bit layers."""
    seen, place = [], ModelSetup.place

    def dtypes(model, trained):
        return {one.dtype for one in model.parameters() if one.requires_grad == trained}

    def watch(setup, *arguments):
        loaded = dtypes(setup.model, False)
        place(setup, *arguments)
        layers = [name for name, module in setup.model.named_modules() if isinstance(module, Linear4bit)]
        seen.append({"loaded": loaded, "frozen": dtypes(setup.model, False), "trained": dtypes(setup.model, True)})
        seen[-1]["4-bit"] = layers

    monkeypatch.setattr(ModelSetup, "place", watch)
    return seen


@pytest.mark.parametrize("options", [{"lora_rank": 2}, {"freeze": ["language"]}])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_frozen_weights_load_and_stay_in_16_bits(config, bf16_folder, held, options, name, dtype):
    train(config(model=bf16_folder, precision=name, training_steps=1, **options))
    assert held == [{"loaded": {torch.bfloat16}, "frozen": {dtype}, "trained": {torch.float32}, "4-bit": []}]


def test_frozen_float32_weights_are_saved_and_handed_back_unrounded(config, plm_folder, model, processor):
    settings = config(precision="bf16", freeze=["language"], training_steps=1, save_every=1)
    run = train(settings, model=model, processor=processor).output_dir
    expected = load_model(plm_folder).model.language_model.state_dict()
    for result in (model, load_model(run), load_model(run / "checkpoint-1")):
        torch.testing.assert_close(result.model.language_model.state_dict(), expected, rtol=0, atol=0)


def test_float32_arithmetic_does_not_depend_on_the_stored_dtype(config, bf16_folder, processor, tmp_path):
    load_model(bf16_folder).save_pretrained(tmp_path / "wide")
    processor.save_pretrained(tmp_path / "wide")
    for name, model in (("a", bf16_folder), ("b", tmp_path / "wide")):
        train(config(name, model=model, training_steps=2))
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_save_dtype_rounds_the_final_model_and_not_the_checkpoints(config):
    run = train(config(training_steps=1, save_every=1, save_dtype="bf16")).output_dir
    exact = weights_in(run / "checkpoint-1")
    assert {tensor.dtype for tensor in exact.values()} == {torch.float32}
    torch.testing.assert_close(weights_in(run), {name: one.bfloat16() for name, one in exact.items()}, rtol=0, atol=0)
    assert AutoModelForImageTextToText.from_pretrained(run).dtype == torch.bfloat16


def test_a_saved_model_equals_save_pretrained_also_over_several_files(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "stock")
    monkeypatch.setattr(save, "_BYTES_PER_FILE", 60_000)
    save.save_model(model, tmp_path / "ours", torch.float32)
    files = sorted((tmp_path / "ours").glob("model-*-of-*.safetensors"))
    assert len(files) > 2
    written = {name: tensor for file in files for name, tensor in load_file(file).items()}
    torch.testing.assert_close(written, weights_in(tmp_path / "stock"), rtol=0, atol=0)
    ours, stock = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "stock"))
    for older_key in ("rope_theta", "rope_scaling"):
        assert ours["text_config"].pop(older_key) and stock["text_config"].pop(older_key)
    assert ours == stock
    torch.testing.assert_close(load_model(tmp_path / "ours").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_evaluate_and_generate_hold_the_model_as_training_does(cli, bf16_folder, data_file, held):
    cli("evaluate", data_file, "--model", bf16_folder, "--precision", "fp16", "--no-generate")
    cli("generate", "q", "--model", bf16_folder, "--precision", "bf16", "--max-new-tokens", 1)
    cli("generate", "q", "--model", bf16_folder, "--precision", "fp32", "--max-new-tokens", 1, "--load-in-4bit")
    assert [one["loaded"] for one in held] == [{torch.bfloat16}] * 3
    assert [one["frozen"] for one in held] == [{torch.float16}, {torch.bfloat16}, {torch.float32, torch.uint8}]


def test_16_bit_products_through_float32_equal_torchs_own(model, processor, examples, monkeypatch):
    monkeypatch.setattr(precision, "cpu_supports", lambda dtype: False)
    monkeypatch.setattr(precision, "_VALUES_PER_CHUNK", 20_000)
    batch = PLMCollator(processor)([examples[0], examples[1]])

    def gradient():
        with torch.autocast("cpu"):
            loss = model(**batch).loss
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(model.parameters()))])

    with precision.fast_products(torch.device("cpu"), torch.bfloat16):
        ours = gradient()
    assert 0 < (ours - gradient()).norm() < 0.03 * ours.norm()


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_qlora_resumes_evaluates_and_merges_into_the_4_bit_weights(config, bf16_folder, data_file, held, name):
    options = {"model": bf16_folder, "lora_rank": 2, "load_in_4bit": True, "precision": name, "learning_rate": 0.02}
    options |= {"training_steps": 4, "save_every": 3, "eval_data": data_file, "eval_every": 3, "sample_answers": 1}
    result = train(config("whole", **options))
    run = result.output_dir
    assert len(held[0]["4-bit"]) == 2 * 7
    assert all("language_model.layers" in layer for layer in held[0]["4-bit"])

    adapter, layer = load_file(run / "adapter/adapter_model.safetensors"), "model.language_model.layers.1.mlp.up_proj"
    down, up = (adapter[f"base_model.model.{layer}.lora_{side}.weight"] for side in "AB")
    assert up.abs().max() > 0.01
    weight = weights_in(bf16_folder)[f"{layer}.weight"]
    packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    computed_with = matmul_4bit(torch.eye(weight.shape[1], dtype=precision.DTYPES[name]), packed, state).T
    torch.testing.assert_close(weights_in(run)[f"{layer}.weight"], computed_with + 2 * up @ down)
    stored = weights_in(run / "dequantized_base")[f"{layer}.weight"]
    assert torch.equal(stored.float(), computed_with.float()) and (stored.dtype == weight.dtype) == (name == "bf16")

    def assert_scores_as_trained(model, **more):
        loss = evaluate(EvaluateConfig(model=model, data=data_file, precision=name, generate=False, **more))["loss"]
        assert loss == pytest.approx(result.metrics["eval_loss"], rel=1e-6 if name == "fp32" else 2e-3)

    assert_scores_as_trained(run)
    assert_scores_as_trained(run / "adapter")
    assert_scores_as_trained(run / "adapter", load_in_4bit=True)
    shutil.rmtree(run / "dequantized_base")  # The originals, rounded again, are the same base.
    assert_scores_as_trained(run / "adapter")
    torch.testing.assert_close(load_model(run / "adapter").state_dict(), load_model(run).state_dict())

    (shutil.copytree(run, run.with_name("cut")) / "training_state.json").unlink()
    assert_same_weights(train(config("cut", **options, resume=True)).output_dir, run)


def test_a_model_lent_for_qlora_comes_back_whole(config, model, processor):
    run = train(config(lora_rank=2, load_in_4bit=True, training_steps=2), model=model, processor=processor).output_dir
    torch.testing.assert_close(model.state_dict(), load_model(run).state_dict())


def test_the_8_bit_optimizer_follows_adamw_and_resumes_exactly(config, tmp_path):
    options = {"training_steps": 6, "save_every": 4, "learning_rate": 5e-3}
    train(config("plain", **options))
    run = train(config("whole", **options, optimizer="adamw_8bit")).output_dir
    ours, plain = (
        [one["loss"] for one in read_jsonl(tmp_path / name / "metrics.jsonl")] for name in ("whole", "plain")
    )
    assert ours == pytest.approx(plain, rel=0.01)
    states = torch.load(run / "checkpoint-4/optimizer.pt")["optimizer"]
    assert "uint8" not in str(states["model.language_model.embed_tokens.weight"])
    assert "uint8" in str(states["model.vision_tower.timm_model.patch_embed.proj.weight"])
    (shutil.copytree(run, tmp_path / "cut") / "training_state.json").unlink()
    assert_same_weights(train(config("cut", **options, optimizer="adamw_8bit", resume=True)).output_dir, run)


@pytest.mark.parametrize("options", [{"optimizer": "adamw_8bit"}, {"load_in_4bit": True, "lora_rank": 2}])
def test_without_bitsandbytes_the_message_says_what_to_install(config, monkeypatch, options):
    monkeypatch.setattr("hf_plm.models.quantization.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install bitsandbytes"):
        train(config(**options))


@pytest.mark.parametrize("layout", ["meta", "transformers"])
def test_convert_writes_bf16(cli, plm_folder, tmp_path, layout):
    cli("convert", plm_folder, tmp_path / "out", "--to", layout, "--dtype", "bf16")
    expected = load_model(plm_folder, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(load_model(tmp_path / "out", dtype="auto").state_dict(), expected, rtol=0, atol=0)
    if layout == "meta":
        assert json.loads((tmp_path / "out/params.json").read_text())["distributed"]["model_dtype"] == "bf16"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-in-4bit", "set lora_rank or freeze language"),
        ("--optimizer adamw_8bit --fsdp", "cannot be sharded"),
        ("--lora-rank 2 --lora-dropout 1", "lora_dropout"),
        ("--max-memory 24", "Give a number and a unit"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, plm_folder, flags, message):
    assert message in cli("train", "--model", plm_folder, "--data", "random", *flags.split(), status=1)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_a_dry_run_or_a_refused_one_leaves_a_lent_model_as_it_was(config, model, processor, options):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    options = options | {"save_dtype": "bf16", "training_steps": 2, "max_tokens": 256}
    train(config(data="random", **options), model=model, processor=processor)
    with pytest.raises(UsageError, match="no known row format"):
        train(config(data=[{"odd": 1}], **options), model=model, processor=processor)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_4_bit_run_without_lora_delivers_its_rounded_weights_and_resumes(config, data_file):
    options = {"load_in_4bit": True, "freeze": ["vision", "language"], "training_steps": 2, "save_every": 1}
    options |= {"eval_data": data_file, "sample_answers": 0}
    run = (result := train(config("whole", **options))).output_dir
    for folder in (run, run / "checkpoint-2"):
        loss = evaluate(EvaluateConfig(model=folder, generate=False))["loss"]
        assert loss == pytest.approx(result.metrics["eval_loss"], rel=1e-6)
    (shutil.copytree(run, run.with_name("cut")) / "training_state.json").unlink()
    assert_same_weights(train(config("cut", **options, resume=True)).output_dir, run)
