"""The manual's examples and those in `examples/`, with tiny models standing in for the real ones."""

import csv
import doctest
import inspect
import json
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import ROOT, SMOLLM2, public_objects, read_jsonl, write_jsonl
from smolvlm import SMOLVLM

import hf_plm
from hf_plm import load_model, prepare_dataset
from hf_plm.cli.commands import COMMANDS
from hf_plm.cli.parser import parse_settings
from hf_plm.commands.demo_datasets import write_clothes

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
GLOBINS = Path("/usr/share/doc/hmmer/examples/tutorial/globins45.fa")


def blocks(language):
    found = (
        (page, re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)) for page in PAGES
    )
    return [pytest.param(code, id=f"{page.stem}-{index}") for page, codes in found for index, code in enumerate(codes)]


def outside_tutorial(found):
    """The tutorial's blocks depend on each other."""
    return [block for block in found if not block.id.startswith("tutorial")]


@pytest.mark.parametrize("code", outside_tutorial(blocks("python")))
def test_python_examples_run(workspace, code):
    exec(code, {"__name__": "__main__"})


@pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")  # transformers' pipeline calls it
@pytest.mark.parametrize("model", [SMOLVLM, "facebook/Perception-LM-1B"])
def test_the_tutorial(workspace, cli, example, model):
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace(SMOLVLM, model)
    shorter = {
        "train": ["--training-steps", 2],
        "evaluate": ["--max-new-tokens", 2],
        "generate": ["--max-new-tokens", 2],
    }
    for language, code in re.findall(r"```(bash|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
            continue
        for program, name, *arguments in map(shlex.split, code.replace("\\\n", " ").splitlines()):
            if program == "python":
                example(Path(name).name, *arguments, "--images", 20)
            else:
                cli(name, *arguments, *shorter.get(name, ()))
    first_rows = list(csv.reader(Path("shapes/questions.csv").read_text().splitlines()))[:3]
    table = [line for line in re.sub(r"[`\\]", "", text).splitlines() if line.startswith("| photo")]
    assert table == [f"| {' | '.join(row)} |".replace("|  |", "| |") for row in first_rows]
    assert Path("runs/shapes/adapter/adapter_model.safetensors").exists()
    assert {record["columns"]["category"] for record in read_jsonl("predictions.jsonl")} == {"colour", "position"}
    assert "Where is the shape?" in Path("report.html").read_text(encoding="utf-8")
    assert [Path(record["media"][0]).name for record in read_jsonl("boxes.jsonl")] == [f"{n}.png" for n in range(4)]


@pytest.mark.parametrize("name", [name for name, value in public_objects().items() if ">>>" in value.__doc__])
def test_docstring_examples_run(workspace, name):
    value = public_objects()[name]
    code = re.search(r"```python\n(.*?)```", inspect.getdoc(value), re.DOTALL)[1]
    names = {one: getattr(hf_plm, one) for one in hf_plm.__all__} | {value.__name__: value}
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(code, names, name, None, 0))
    assert (result.failed, result.attempted > 0) == (0, True)


def test_docstrings_describe_every_argument_and_result():
    for name, value in public_objects().items():
        signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
        arguments = [one for one in signature.parameters if one not in ("self", "args", "kwargs", "_left_out")]
        assert [one for one in arguments if not re.search(rf"^ +\**{one}\b", value.__doc__, re.MULTILINE)] == [], name
        if not inspect.isclass(value) and signature.return_annotation is not None:
            assert "Returns:" in value.__doc__, name


def test_help_shows_each_settings_meaning():
    text = " ".join(hf_plm.TrainConfig.__doc__.split())
    assert "warmup_steps (`int`, *optional*, defaults to `0`): Steps over which" in text
    assert all(item.metadata["help"][:30] in text for item in fields(hf_plm.TrainConfig))


@pytest.mark.parametrize("lines", blocks("json"))
def test_example_rows_are_read_whole(workspace, processor, lines):
    rows = list(map(json.loads, lines.splitlines()))
    assert prepare_dataset(rows, processor)["shortened"] == [""] * len(rows)


def test_example_commands_have_valid_flags(workspace):
    (workspace / "runs/first").mkdir(parents=True)
    (workspace / "runs/first/train_config.yaml").write_text("{data: train.jsonl, eval_share: 0.5}")
    scripts = [block.values[0] for block in outside_tutorial(blocks("bash"))]
    lines = [line for script in scripts for line in script.replace("\\\n", " ").splitlines()]
    commands = [
        shlex.split(match[1], comments=True)
        for line in lines
        if (match := re.search(r"(?:hf-plm|-m hf_plm) (.*)", line))
    ]
    assert len(commands) > 15
    for name, *arguments in commands:
        command = COMMANDS[name]
        assert isinstance(parse_settings(name, command, arguments), command.settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        target = target or page.name
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_three_ways_in(example, plm_folder, data_file, tmp_path):
    assert "The loss covers: 'A mug.<|im_end|>'" in example("load_tokenizer.py", SMOLLM2)
    assert "'pixel_values': [1, 10, 3, 56, 56]" in example("map_dataset.py", plm_folder, data_file)
    example("stock_trainer.py", plm_folder, data_file, tmp_path)
    assert not load_model(tmp_path).lm_head.weight.equal(load_model(plm_folder).lm_head.weight)


def test_the_accelerate_loop_takes_the_models_own_loss(example, plm_folder, workspace, tmp_path):
    data_file = workspace / "train.jsonl"
    printed = example("accelerate_loop.py", plm_folder, data_file, tmp_path)
    processor, model = hf_plm.PLMProcessor.from_pretrained(plm_folder), load_model(plm_folder)
    (loss,) = re.findall(r"loss (.*)", printed)
    expected = model(**hf_plm.PLMCollator(processor)(list(prepare_dataset(data_file, processor)))).loss
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    assert not load_model(tmp_path).lm_head.weight.equal(model.lm_head.weight)


def test_each_figure_of_the_readme_stands_in_the_manual():
    manual = " ".join(page.read_text(encoding="utf-8") for page in PAGES[2:])
    figures = re.findall(r"\b\d[\d.,½]*(?:×|%| (?:s|minutes|GB|GiB)\b)", PAGES[0].read_text(encoding="utf-8"))
    assert len(figures) > 8
    assert [one for one in figures if not re.search(rf"(?<![\d.]){re.escape(one)}", manual)] == []


@pytest.mark.skipif(not GLOBINS.exists(), reason="needs Debian's hmmer-examples")
def test_the_protein_example(example, tmp_path):
    (tmp_path / "few.fa").write_text(">".join(GLOBINS.read_text().split(">")[:6]))
    printed = example("globins.py", tmp_path / "few.fa", tmp_path, "--steps", 5)
    losses = [record["eval_loss"] for record in read_jsonl(tmp_path / "model/metrics.jsonl") if "eval_loss" in record]
    assert losses[-1] < losses[0]
    assert re.search(r"fine-tuned: [\d.]+% in 1, [\d.]+% in 4", printed)


def test_the_alignment_examples(example, seeing, tmp_path):
    write_clothes(tmp_path / "data")
    for path in (tmp_path / "data").glob("*.jsonl"):
        write_jsonl(path, read_jsonl(path)[:8])
    shutil.copytree(seeing, tmp_path / "model")
    for name in ("dpo", "grpo"):
        assert re.search(
            r"before step 0 .*eval_exact_match.*after step 0 .*eval_exact_match",
            example(f"{name}.py", tmp_path, "--steps", 1),
            re.DOTALL,
        )
