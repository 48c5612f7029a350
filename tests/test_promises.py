"""What a release promises: its names, signatures and flags keep working, and what it stored keeps opening.

`public_api.json` may gain entries, and `format_1` never changes.
"""

import inspect
import json
import re
import shutil
from dataclasses import fields, is_dataclass

import pytest
from helpers import ROOT, assert_same_weights, read_jsonl

import hf_plm
from hf_plm import PLMCollator, PLMProcessor, load_model, prepare_dataset, read_conversations
from hf_plm.cli import COMMANDS
from hf_plm.cli.arguments import shipped_configs
from hf_plm.settings import flag

METHODS = {
    "PLMTokenizer": ["from_pretrained", "encode_conversation", "encode_prompt"],
    "PLMProcessor": ["from_pretrained", "save_pretrained", "encode_batch", "normalize"],
    "PLMCollator": ["__call__"],
    "SequenceCollator": ["__call__"],
    "TokenBudgetSampler": ["set_epoch"],
}


def parameters(function):
    """Each parameter as it would be written, with a star before those that must be named."""
    return [
        "*" * (one.kind == one.KEYWORD_ONLY) + re.sub(" at 0x\\w+", "", str(one.replace(annotation=one.empty)))
        for one in inspect.signature(function).parameters.values()
    ]


def public_api():
    api = {}
    for module in (hf_plm, hf_plm.media, hf_plm.decoding, hf_plm.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            api[path] = parameters(value.__init__ if inspect.isclass(value) and not is_dataclass(value) else value)
            api |= {f"{path}.{method}": parameters(getattr(value, method)) for method in METHODS.get(name, ())}
    for name, command in COMMANDS.items():
        settings = fields(command.settings)
        flags = [f"*{flag(item.name)}={item.default!r}" for item in settings]
        choices = [f"*{flag(item.name)}=one of {choice}" for item in settings for choice in item.metadata["choices"]]
        api[f"hf-plm {name}"] = [*command.positionals, *flags, *choices]
    api["hf-plm --config"] = [f"*--config={name}" for name in sorted(shipped_configs())]
    return api


def test_public_names_signatures_and_flags_only_grow():
    promised, now = json.loads((ROOT / "tests" / "public_api.json").read_text()), public_api()
    assert promised.keys() == now.keys(), "A name was lost, or a new one is not yet in public_api.json."
    for name, old in promised.items():
        positional = [one for one in old if not one.startswith("*")]
        assert [one for one in now[name] if not one.startswith("*")] == positional, name
        assert set(old) <= set(now[name]), name
        assert all("=" in one for one in set(now[name]) - set(old)), f"{name} has a new argument with no default"


def test_public_attributes(processor, examples, data_file):
    promised = [
        (processor, "tokenizer tile_size patch_size pooling_ratio max_tiles max_frames max_length tokens_per_tile"),
        (processor.tokenizer, "stop_tokens eot_id image_token_id video_token_id"),
        (hf_plm.SequenceCollator(processor.tokenizer), "rows_left_out"),
        (hf_plm.DataError("problem"), "origin problem remedy cause"),
    ]
    assert [name for value, names in promised for name in names.split() if not hasattr(value, name)] == []
    assert hf_plm.DataError.__mro__[:3] == (hf_plm.DataError, hf_plm.UsageError, ValueError)
    assert {"input_ids", "labels", "length", "tiles"} <= set(examples.column_names)
    assert {"messages", "media", "regions", "answers", "origin"} <= set(read_conversations(data_file).column_names)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Two runs of 6 steps as they stood after 3, beside the weights on which they ended.

    `run` trains all weights on a prepared dataset; `lora` trains an adapter on a stream, with held-out rows.
    """
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_1", tmp_path / "moved"))
    return tmp_path / "moved"


def test_format_1_processor_and_dataset_open_whole(stored):
    processor = PLMProcessor.from_pretrained("run/checkpoint-3")
    assert (processor.tile_size, processor.max_tiles, processor.max_frames, processor.overflow) == (28, 2, 2, "shrink")
    old, fresh = (
        PLMCollator(processor)(list(prepare_dataset(source, processor))) for source in ("prepared", "rows.jsonl")
    )
    assert old.keys() == fresh.keys()
    assert all(old[name].equal(fresh[name]) for name in old)
    assert load_model("run/checkpoint-3")(**old).loss.isfinite()


def test_format_1_adapter_finds_and_knows_its_base(stored, caplog):
    base, adapted = (load_model(name).model.language_model.layers[0].mlp for name in ("start", "lora/checkpoint-3"))
    assert not base.up_proj.weight.equal(adapted.up_proj.weight)
    assert not caplog.records


@pytest.mark.parametrize("run", ["run", "lora"])
def test_format_1_checkpoint_resumes_to_the_same_end(cli, stored, run):
    assert ", from step 3" in cli("train", "--config", f"{run}/train_config.yaml", "--resume")
    assert_same_weights(run, f"{run}_ended", 1e-4)
    ours, theirs = (
        [record.get("loss") or record["eval_loss"] for record in read_jsonl(f"{name}/metrics.jsonl")]
        for name in (run, f"{run}_ended")
    )
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    "record", ["prepared/plm_dataset.json", "start/plm_processor.json", "run/checkpoint-3/training_state.json"]
)
def test_a_later_format_is_refused(cli, stored, record):
    (stored / record).write_text(json.dumps(json.loads((stored / record).read_text()) | {"format_version": 2}))
    printed = cli("train", "--config", "run/train_config.yaml", "--resume", status=1)
    assert f"{record} has format version 2, from a newer hf_plm" in printed
