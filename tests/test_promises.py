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
from hf_plm import PLMCollator, PLMProcessor, load_model, prepare_dataset
from hf_plm.cli import COMMANDS
from hf_plm.cli.arguments import flag

METHODS = {
    "PLMTokenizer": ["from_pretrained", "encode_conversation", "encode_prompt"],
    "PLMProcessor": ["from_pretrained", "save_pretrained", "encode_batch", "normalize"],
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
            value = getattr(module, name)
            api[f"{module.__name__}.{name}"] = parameters(
                value.__init__ if inspect.isclass(value) and not is_dataclass(value) else value
            )
            api |= {
                f"{module.__name__}.{name}.{method}": parameters(getattr(value, method))
                for method in METHODS.get(name, ())
            }
    for name, command in COMMANDS.items():
        api[f"hf-plm {name}"] = [
            *command.positionals,
            *(f"*{flag(item.name)}={item.default!r}" for item in fields(command.settings)),
        ]
    return api


def test_public_names_signatures_and_flags_only_grow():
    promised, now = json.loads((ROOT / "tests" / "public_api.json").read_text()), public_api()
    assert promised.keys() == now.keys(), "A name was lost, or a new one is not yet in public_api.json."
    for name, old in promised.items():
        positional = [one for one in old if not one.startswith("*")]
        assert [one for one in now[name] if not one.startswith("*")] == positional, name
        assert set(old) <= set(now[name]), name
        assert all("=" in one for one in set(now[name]) - set(old)), f"{name} has a new argument with no default"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run of 6 steps on a prepared dataset, as it stood after 3, beside the weights on which it ended."""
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


def test_format_1_checkpoint_resumes_to_the_same_end(cli, stored):
    cli("train", "--config", "run/train_config.yaml", "--resume")
    assert_same_weights("run", "ended", 1e-4)
    ours, theirs = ([record["loss"] for record in read_jsonl(f"{name}/metrics.jsonl")] for name in ("run", "ended"))
    assert ours == pytest.approx(theirs, rel=1e-4)
