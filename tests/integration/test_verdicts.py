"""Every command gives a row the same verdict, and each remedy works."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from helpers import ROOT, assert_same_weights, cut_short, read_jsonl, turns, write_jsonl, write_video
from PIL import Image

from hf_plm import (
    DataError,
    PLMCollator,
    PLMProcessor,
    UsageError,
    generate,
    prepare_dataset,
    read_conversations,
    train,
)

QA = {"question": "What?", "answer": "That."}
IMAGE, VIDEO = {"image": "a.png", **QA}, {"video": "a.mp4", **QA}  # 160 × 50; and 6 s of 64 × 48
BOXED = IMAGE | {"answer": "<|bbox0|>"}
LONG = {"conversations": turns("First?", "One.", "Second?" * 200, "Two.")}


def chat(*texts, last_but_one=None):
    messages = turns(*texts)
    messages[-3] |= last_but_one or {}
    return {"conversations": messages}


def swift(box, **objects):
    return IMAGE | {"answer": "<bbox>", "objects": {"bbox": [box], **objects}}


# The cause, the row, words of the remedy, and what following those changes in the row.
BAD = [
    ("stray box", BOXED | {"bbox": [0.1, 0.2, 0.5, 0.5]}, "xywh_fractions", {"box_format": "xywh_fractions"}),
    ("stray box", BOXED | {"bbox": [0, 0, 1, 1]}, "xyxy_fractions", {"box_format": "xyxy_fractions"}),
    ("other box format", BOXED | {"bbox": [80, 25, 150, 45]}, "xyxy (two corners)", {"box_format": "xyxy"}),
    ("stray box", BOXED | {"bbox": [1200, 10, 50, 20]}, "width and height", {"width": 1600, "height": 500}),
    ("stray box", BOXED | {"bbox": [50, 10, -20, 20]}, "correct the box", {"bbox": [30, 10, 20, 20]}),
    (
        "stray box",
        BOXED | {"bbox": [9, 9, 9, 9], "width": 50, "height": 160},
        "that size",
        {"width": 160, "height": 50},
    ),
    ("stray box", swift([0.1, 0.2, 0.5, 0.5]), "bbox_type norm1", swift([0.1, 0.2, 0.5, 0.5], bbox_type="norm1")),
    ("stray box", VIDEO | {"bbox_map": {"99": [1, 1, 9, 9]}}, "from 0", {"bbox_map": {"59": [1, 1, 9, 9]}}),
    ("stray box", VIDEO | {"bbox_map": {"0": [0.1, 0.1, 0.9, 0.9]}}, "pixels", {"bbox_map": {"0": [6, 5, 58, 43]}}),
    ("tag without media", QA | {"question": "<image>\nWhat?"}, "Add it", {"image": "a.png"}),
    ("tag without media", QA | {"question": "Explain <video>."}, "`<video>`", {"question": "Explain `<video>`."}),
    ("tag without media", QA | {"images": ["a.png"] * 2, "question": "<video>?"}, "text", {"question": "`<video>`?"}),
    (
        "tags do not match media",
        IMAGE | {"question": "<image> or <image>?"},
        "Add the others",
        {"image": ["a.png"] * 2},
    ),
    ("empty answer", IMAGE | {"answer": " \n"}, "Write the answer", {"answer": "This."}),
    ("empty answer", chat("q", "", "r", "a"), '"loss": false', chat("q", "", "r", "a", last_but_one={"loss": False})),
    ("short video", VIDEO | {"video": "cut.mkv"}, "end_time", {"end_time": 2}),
    ("clip outside the video", VIDEO | {"start_time": 7}, "in seconds", {"start_time": 0.7}),
    ("clip outside the video", VIDEO | {"start_time": 2, "end_time": 50}, "leave end_time out", {"end_time": None}),
    ("too long", LONG, "shorten the row", {"conversations": turns("First?", "One.")}),
    ("several pages", IMAGE | {"image": "pages.tif"}, "list those", {"image": ["a.png", "a.png"]}),
    ("several pages", IMAGE | {"image": "moving.gif"}, "as a video", {"image": None, "video": "moving.gif"}),
    ("tag without media", QA | {"question": "Describe <image> in detail."}, "Add it", {"image": "a.png"}),
    ("tag without media", QA | {"question": "<|image|>What?"}, "backticks", {"question": "`<|image|>`What?"}),
    ("other units", VIDEO | {"answer": "[3.5, 9.0]"}, "say seconds", {"question": "When, in seconds?"}),
    ("other units", VIDEO | {"answer": "[0, 7]"}, "answer_text", {"answer": None, "answer_text": "[0, 7]"}),
    (
        "other units",
        IMAGE | {"image": "wide.png", "answer": "[9, 5, 1100, 40]"},
        "say pixels",
        {"system": "In pixels."},
    ),
    (
        "other units",
        VIDEO | {"answer": "From [1.5, 4.0]."},
        "write <|time0|>",
        {"answer": "From <|time0|>.", "intervals": [[1.5, 4.0]]},
    ),
    (
        "other units",
        IMAGE | {"image": "wide.png", "answer": "[900, 5, 1100, 40]"},
        '"bbox": [[900, 5, 1100, 40]] with box_format xyxy',
        {"answer": "<|bbox0|>", "bbox": [[900, 5, 1100, 40]], "box_format": "xyxy"},
    ),
]
SLOPPY = [
    BOXED | {"bbox": [-1, 0, 163, 51.5]},
    BOXED | {"bbox": [[40, 10, 0, 0], [999, 999, 9, 9]]},  # a point, and a box that no tag names
    BOXED | {"bbox": [0.1, 0.2, 0.5, 0.5], "width": 1, "height": 1},
    QA | {"question": "What do the <video> element and <image></image> do?"},
    QA | {"question": "What does docker run <image> do? Explain the HTML5 <video> and <audio> elements."},
    QA | {"answer": "Write <image>."},
    IMAGE | {"question": "Is <image 1> red, or is <image 1> blue?"},
    {"image": "a.png", "conversations": turns([{"type": "image"}, {"type": "text", "text": "<image>\nWhat?"}], "a")},
    VIDEO | {"start_time": 2, "end_time": 7.2},
    VIDEO | {"answer": "[1, 3], at [120, 300]", "bbox_map": {"0": [1, 1, 9, 9], "60": [70, 1, 90, 9]}},
    IMAGE | {"answer": "[80, 10, 150, 40] in [1990, 2000, 2010, 2020]"},
    IMAGE | {"image": "preview.tif"},
    IMAGE | {"image": "phone.jpg"},
    {"conversations": turns("q", "a", "And?")},
    {"question": "q", "chosen": "same", "rejected": "same"},  # sft needs only one side.
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    first, second = (Image.new("RGB", (160, 50), colour) for colour in ("red", "blue"))
    first.save(folder / "a.png")
    first.resize((1200, 50)).save(folder / "wide.png")
    first.save(folder / "pages.tif", save_all=True, append_images=[second])
    first.save(folder / "moving.gif", save_all=True, append_images=[second], duration=100)
    first.save(folder / "phone.jpg", "MPO", save_all=True, append_images=[second])
    first.save(folder / "preview.tif", save_all=True, append_images=[first.reduce(2)], tiffinfo={254: 1})
    write_video(folder / "a.mp4", 60)
    cut = write_video(folder / "cut.mkv", 100, codec="mpeg4")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    return folder


def causes(errors):
    """By each row's number."""
    return {int(re.search(r"row (\d+)", error["origin"])[1]): error["cause"] for error in errors}


def test_every_command_refuses_the_same_rows(cli, plm_folder, folder, tmp_path):
    rows = [row for _, row, _, _ in BAD] + SLOPPY
    expected = {number: cause for number, (cause, *_) in enumerate(BAD, start=1)}
    given = ["--model", plm_folder, "--data", write_jsonl(folder / "all.jsonl", rows)]
    report = json.loads(cli("check", *given, "--json", status=1).out)
    found = {"check": causes(one | {"cause": cause} for cause, some in report["errors"].items() for one in some)}
    training = ["train", "--training-steps", 1, "--num-workers", 0, "--output-dir"]
    commands = {
        "prepare": ["prepare", "--output-dir", tmp_path / "prepare"],
        "train": [*training, tmp_path / "train"],
        "stream": [*training, tmp_path / "stream", "--streaming", "--stream-buffer", len(rows)],
        "evaluate": [
            "evaluate",
            "--max-new-tokens",
            1,
            "--num-workers",
            0,
            "--predictions",
            tmp_path / "evaluate/a.jsonl",
        ],
    }
    for name, command in commands.items():
        cli(*command, *given, "--on-error", "skip")
        (rejects,) = (tmp_path / name).glob("*rejects*")
        found[name] = causes(read_jsonl(rejects))
    assert found.pop("evaluate") == {number: cause for number, cause in expected.items() if cause != "other units"}
    assert found == dict.fromkeys(found, expected)


def test_units_are_free_where_nothing_is_taught(cli, config, model, processor, plm_folder, folder, tmp_path):
    rows = [VIDEO | {"video": str(folder / "a.mp4"), "answer": "[1.5, 4.0]"}]
    data = write_jsonl(tmp_path / "seconds.jsonl", rows)
    cli("generate", "--data", data, "--model", plm_folder, "--max-new-tokens", 1, "--predictions", tmp_path / "a.jsonl")
    generate(model, processor, rows, max_new_tokens=1)
    PLMCollator(processor, for_generation=True)(rows)
    assert train(config(eval_data=data, training_steps=1)).metrics["eval_loss"] > 0
    assert "other units" in cli("check", data, "--model", plm_folder, "--objective", "grpo", status=1)
    saved = list(read_conversations(rows, columns={"answer_text": "answer"}))
    assert len(prepare_dataset(saved, processor)) == 1


def test_check_passes_sloppy_rows_and_mended_ones(cli, plm_folder, folder):
    rows = SLOPPY + [row | change for _, row, _, change in BAD]
    report = json.loads(cli("check", write_jsonl(folder / "good.jsonl", rows), "--model", plm_folder, "--json").out)
    assert (report["rows"]["read"], report["rows"]["skipped"]) == (len(rows), 0)


def test_check_judges_the_held_out_rows_too(cli, plm_folder, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [QA | {"split": "train"}, IMAGE | {"split": "val"}])
    bad = write_jsonl(tmp_path / "bad.jsonl", [IMAGE])
    (path := tmp_path / "run.yaml").write_text(f"model: {plm_folder}\ndata: {data}\neval_data: {bad}\n")
    report = json.loads(cli("check", "--config", path, "--json", status=1).out)
    assert (report["errors"], list(report["held_out"]["errors"])) == ({}, ["missing image"])
    assert "rows.jsonl (val), held out" in cli("check", data, "--model", plm_folder, "--eval-split", "val", status=1)


def test_map_and_the_collator_refuse_them_too_with_the_remedy(processor, folder):
    for cause, row, remedy, _ in BAD:
        with pytest.raises(DataError, match=re.escape(remedy)) as collated:
            PLMCollator(processor, media_root=folder)([row])
        with pytest.raises(DataError) as mapped:
            processor.encode_batch({name: [value] for name, value in row.items()}, media_root=folder)
        assert (collated.value.cause, str(mapped.value)) == (cause, str(collated.value))
    with Image.open(folder / "pages.tif") as pages:
        with pytest.raises(DataError, match="several pages"):
            PLMCollator(processor)([QA | {"image": pages}])
        pages.seek(1)
        assert PLMCollator(processor)([QA | {"image": pages}])["pixel_values"][0, 0, :, 0, 0].tolist() == [-1, -1, 1]


CHOICES = [QA | {"options": ["x", "y"], "answer": 1 + number % 2} for number in range(20)]


@pytest.mark.parametrize(
    ("rows", "remedy"),
    [
        (CHOICES, "{answer_from_1: answer}"),
        ([VIDEO | {"answer": answer} for answer in ("[1, 2]", "[1.5, 4.0]") * 10], "say seconds"),
        ([IMAGE | {"image": "wide.png", "answer": f"[9, 5, {right}, 40]"} for right in (99, 1100) * 10], "say pixels"),
        ([BOXED | {"bbox": box} for box in ([5, 5, 20, 20], [80, 25, 150, 45]) * 10], "Set box_format to xyxy."),
    ],
)
def test_skipping_does_not_hide_another_convention(config, folder, rows, remedy):
    data = write_jsonl(folder / "convention.jsonl", rows)
    for options in ({}, {"streaming": True, "stream_buffer": 40}):
        with pytest.raises(DataError, match=f"9 more rows are like it.*{re.escape(remedy)}"):
            train(config(data=data, on_error="skip", training_steps=1, overwrite=True, **options))


def test_slips_are_skipped_and_indices_may_count_from_1(processor, folder):
    with pytest.raises(DataError, match="answer_from_1"):
        read_conversations(CHOICES, on_error="skip")
    read = read_conversations(CHOICES, columns={"answer_from_1": "answer"})
    assert [messages[-1]["content"] for messages in read["messages"]] == ["A", "B"] * 10
    assert len(read_conversations(CHOICES[:-1], on_error="skip")) == 10
    assert len(read_conversations([*CHOICES, CHOICES[0] | {"answer": 0}], on_error="skip")) == 11
    boxes = [BOXED | {"bbox": box} for box in [[80, 25, 150, 45]] * 10 + [[1, 30, 9, 9]]]
    assert len(prepare_dataset(boxes, processor, on_error="skip", media_root=folder)) == 1


def test_a_long_row_is_cut_only_if_overflow_says_so(processor, tmp_path):
    with pytest.raises(DataError, match='set overflow to "cut"') as caught:
        prepare_dataset([LONG], processor)
    needed = int(re.search(r"Raise max_length to (\d+)", caught.value.remedy)[1])
    assert prepare_dataset([LONG], replace(processor, max_length=needed))["length"] == [needed]
    replace(processor, overflow="cut").save_pretrained(tmp_path)
    assert prepare_dataset([LONG], PLMProcessor.from_pretrained(tmp_path))["shortened"] == ["too long"]
    assert processor.tokenizer.encode_conversation(LONG["conversations"], max_length=1024).is_valid


def test_a_row_that_was_cut_is_never_asked_an_earlier_question(cli, config, model, processor, plm_folder, tmp_path):
    data, answers = write_jsonl(tmp_path / "rows.jsonl", [LONG, QA]), tmp_path / "answers.jsonl"
    command = ["evaluate", data, "--model", plm_folder, "--overflow", "cut", "--max-new-tokens", 1, "--num-workers", 0]
    assert "row 1: max_length cut off the row's last question" in cli(*command, "--predictions", answers, status=1)
    cli(*command, "--predictions", answers, "--on-error", "skip")
    assert [record["question"] for record in read_jsonl(answers)] == ["What?"]
    examples = prepare_dataset(data, replace(processor, overflow="cut"))
    with pytest.raises(DataError, match="last question"):
        generate(model, processor, examples, max_new_tokens=1)
    with pytest.raises(DataError, match="last question"):
        PLMCollator(processor, for_generation=True)(list(examples))
    with pytest.raises(DataError, match="last question"):
        train(config(eval_data=data, overflow="cut", metrics=["exact_match"]))
    assert not (tmp_path / "run/train_config.yaml").exists()
    assert train(config(eval_data=data, overflow="cut", training_steps=1)).metrics["eval_loss"] > 0


def test_a_run_of_an_earlier_release_goes_on_cutting(config, tmp_path):
    """Its model names no overflow, as the released checkpoints do not."""
    start = shutil.copytree(ROOT / "tests/format_1/start", tmp_path / "start")
    (start / "plm_processor.json").unlink()
    data = write_jsonl(tmp_path / "rows.jsonl", [LONG, QA])
    options = {"model": start, "data": data, "max_length": 400, "training_steps": 2, "save_every": 1}
    train(config("whole", overflow="cut", **options))
    run = shutil.copytree(tmp_path / "whole", tmp_path / "run")
    cut_short(run, 1)
    settings, path = run / "train_config.yaml", run / "checkpoint-1/training_state.json"
    settings.write_text(settings.read_text().replace("overflow: cut", "overflow: null"))
    state = json.loads(path.read_text())
    del state["own_checksum"]
    state["settings"]["overflow"] = None
    path.write_text(json.dumps(state))
    with pytest.raises(UsageError, match="past max_length"):
        train(config(resume=True, **options))
    path.write_text(json.dumps(state | {"began_in_release": 2}))
    train(config(resume=True, **options))
    assert_same_weights(run, tmp_path / "whole")


def test_a_prepared_folder_needs_its_overflow_only_if_that_shortened_a_row(cli, plm_folder, processor, tmp_path):
    for name, rows in (("whole", [QA]), ("cut", [QA, LONG])):
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        cli("prepare", data, "--model", plm_folder, "--overflow", "cut", "--output-dir", tmp_path / name)
    assert len(prepare_dataset(tmp_path / "whole", processor)) == 1
    with pytest.raises(UsageError, match="overflow was 'cut'"):
        prepare_dataset(tmp_path / "cut", processor)
    assert len(prepare_dataset(tmp_path / "cut", replace(processor, overflow="cut"))) == 2
