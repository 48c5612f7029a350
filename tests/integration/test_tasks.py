"""Detection, classes and moments, from their own files to scores and predictions, with no flag."""

import json

import pytest
import scenes
import torch
from browser import measure
from datasets import ClassLabel, Dataset, Features, List, Value
from helpers import read_jsonl, write_jsonl, write_video
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoModelForImageTextToText, pipeline

from hf_plm import DataError, EvaluateConfig, PLMCollator, PLMProcessor, evaluate, generate, load_model, train
from hf_plm.core.annotation import Annotation
from hf_plm.generation.choosing import Chooser

FAMILIES = pytest.mark.parametrize("family", ["plm_folder", "smolvlm_folder"])
COLOURS = {"red": (255, 0, 0), "dark red": (90, 0, 0), "<b>blue": (0, 0, 255)}


@pytest.fixture
def colours(tmp_path):
    for split, shades in (("train", range(4)), ("val", range(4, 6))):
        for name, (red, _, blue) in COLOURS.items():
            (folder := tmp_path / "colours" / split / name).mkdir(parents=True)
            for shade in shades:
                Image.new("RGB", (20, 20), (red, shade, blue)).save(folder / f"{shade}.png")
    return tmp_path / "colours"


@FAMILIES
def test_detection(family, cli, says, request, tmp_path):
    model, data = request.getfixturevalue(family), scenes.coco(tmp_path / "coco")
    checked = cli("check", data, "--model", model)
    assert "held out" in checked and "Classes: mug (3), tea pot (1)" in checked
    cli("inspect", data, "--model", model, "--html", "rows.html")
    assert measure(tmp_path / "rows.html", "all('.box').map(one => one.textContent)") == [
        "mug",
        "mug",
        "tea pot",
        "mug",
    ]
    trained = cli("train", "--model", model, "--data", data, "--output-dir", "run", "--training-steps", 1)
    assert "The split val is held out" in trained

    says("tea pot [500,250,875,700]\nmug [250,250,750,750]\nfork [000,000,100,100]", model)
    results = json.loads(cli("evaluate", "--model", "run", "--html", "page.html", "--coco-results", "found.json").out)
    assert results["box_f1"] == pytest.approx((1 / 3 + 1 / 2 + 0) / 3)
    assert {name: own["recall"] for name, own in results["object_classes"].items()} == pytest.approx(
        {"mug": 1 / 3, "tea pot": 1, "(others)": None}
    )
    truth = COCO(data / "annotations/instances_val2017.json")
    official = COCOeval(truth, truth.loadRes("found.json"), "bbox")
    official.evaluate(), official.accumulate(), official.summarize()
    assert [results["map"], results["map_50"]] == pytest.approx(official.stats[:2])
    counts = "['.missed', '.wrong', '.given.matched'].map(state => all('.worst .box' + state).length)"
    assert measure(tmp_path / "page.html", counts) == [2, 7, 2]

    cli(
        "generate", "--model", "run", "--data", data / "val2017", "--prompt", "Find them.", "--predictions", "new.jsonl"
    )
    first, second, _ = read_jsonl("new.jsonl")[0]["objects"]
    assert (first["label"], first["pixels"]) == ("tea pot", [100, 25, 175, 70])
    assert 1 > first["confidence"] > second["confidence"]
    for record, found in zip(read_jsonl("predictions.jsonl"), (1 / 3, 1, 1), strict=True):
        confidences = [one["confidence"] for one in record["objects"]]
        assert record["confidence"] == pytest.approx(sum(confidences) / 3)
        assert record["suspicion"] == pytest.approx(found * confidences[found < 1])  # Only the first has a tea pot.
    assert "mug [50.0, 25.0, 150.0, 75.0] px" in cli("generate", "--model", "run", "--image", data / "val2017/a.png")


def test_coco_results_are_refused_for_other_data_before_any_work(cli, plm_folder, tmp_path):
    arguments = ("evaluate", scenes.voc(tmp_path / "voc"), "--model", plm_folder, "--coco-results", "found.json")
    assert "one COCO file" in cli(*arguments, status=1)
    assert not (tmp_path / "predictions.jsonl").exists()


@pytest.mark.parametrize("streaming", [False, True])
def test_objects_are_a_reward(streaming, cli, plm_folder, tmp_path):
    run = ("--output-dir", "run", "--training-steps", 1, "--max-new-tokens", 4, *["--streaming"] * streaming)
    data = scenes.yolo(tmp_path / "yolo")
    cli("train", "--model", plm_folder, "--data", data, "--objective", "grpo", "--rewards", "box_f1", "map", *run)
    assert read_jsonl("run/metrics.jsonl")[-1]["eval_reward"] == 0


@FAMILIES
def test_probabilities_are_stock_transformers_likelihoods(family, request, media):
    folder, classes = request.getfixturevalue(family), ["A", "A b", "Another one", "Z"]
    processor, stock = PLMProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    rows = [
        {"image": str(media / name), "question": one} for name in ("coffee.jpg", "chelsea.jpg") for one in ("?", "Is?")
    ]
    chosen = generate(load_model(folder), processor, rows, classes=classes, return_details=True)
    tokenizer, gap = processor.tokenizer, " " * (family == "smolvlm_folder")
    for row, answer in zip(rows, chosen, strict=True):
        content = [{"type": "image", "path": row["image"]}, {"type": "text", "text": row["question"]}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
        ).convert_to_tensors("pt")

        def likelihood(ids, inputs=inputs):
            whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
            with torch.no_grad():
                logits = stock(input_ids=whole, pixel_values=inputs["pixel_values"]).logits[0, -len(ids) - 1 : -1]
            return logits.double().log_softmax(1)[range(len(ids)), ids].sum()

        def endings(name):
            ids = tokenizer.encoder.encode(gap + name)
            return [*([*ids, stop] for stop in processor.stop_tokens), tokenizer.encoder.encode(f"{gap}{name}.")]

        totals = torch.stack([torch.stack(list(map(likelihood, endings(name)))).logsumexp(0) for name in classes])
        ours = torch.tensor([answer.details["probabilities"][name] for name in classes], dtype=torch.float64)
        torch.testing.assert_close(ours.log(), totals.log_softmax(0), atol=1e-3, rtol=0)
        assert (answer.text, answer.confidence) == (classes[totals.argmax()], pytest.approx(ours.max().item()))


def test_options_are_chosen_among_unless_the_row_asks_for_reasoning(plm_folder):
    rows = [
        {"question": one, "choices": ["red", "JSON"], "answer": "B"} for one in ("Sky?", "Sky? Think step by step.")
    ]
    evaluate(EvaluateConfig(model=plm_folder, data=rows, max_new_tokens=2))
    chosen, generated = read_jsonl("predictions.jsonl")
    assert chosen["final_answer"] == max("AB", key=chosen["probabilities"].get)
    assert sum(chosen["probabilities"].values()) == pytest.approx(1)
    assert "probabilities" not in generated and generated["stop_reason"] == "length"


@FAMILIES
def test_class_folders(family, cli, colours, request, tmp_path):
    model = request.getfixturevalue(family)
    cli(
        "train",
        "--model",
        model,
        "--data",
        colours,
        "--output-dir",
        "run",
        "--training-steps",
        1,
        "--metrics",
        "choice",
    )
    results = json.loads(cli("evaluate", "--model", "run", "--html", "page.html").out)
    records = read_jsonl("predictions.jsonl")
    assert read_jsonl("run/metrics.jsonl")[-1]["eval_choice"] == results["choice"]
    assert all("/val/" in one["media"][0] and one["prediction"] in COLOURS for one in records)
    assert {name: sum(own.values()) for name, own in results["confusion"].items()} == dict.fromkeys(COLOURS, 2)
    assert measure(tmp_path / "page.html", "all('#confusion tbody th').map(one => one.textContent)") == sorted(COLOURS)
    assert json.loads(cli("evaluate", colours, "--model", "run").out) == results

    cli("generate", "--model", "run", "--data", colours / "val/red", "--predictions", "new.jsonl")
    scored = {one["media"][0]: one["probabilities"] for one in records}
    assert [one["probabilities"] for one in read_jsonl("new.jsonl")] == [
        pytest.approx(scored[str(colours / f"val/red/{shade}.png")], abs=1e-4) for shade in (4, 5)
    ]
    assert cli("generate", "--model", "run", "--image", colours / "val/red/4.png").out.strip() in COLOURS


@pytest.mark.parametrize("held_out", [(), ("--eval-share", 0.25)])
def test_a_classifier_is_evaluated_as_it_was_in_its_run(held_out, cli, colours, parts, tmp_path):
    run = ("--output-dir", "run", "--training-steps", 2, "--num-workers", 0, *held_out)
    cli("train", "--task", "classification", "--model", parts / "vit", "--data", colours, *run)
    results, logged = (
        json.loads(cli("evaluate", "--model", "run", "--html", "page.html").out),
        read_jsonl("run/metrics.jsonl")[-1],
    )
    assert results["rows"] == (3 if held_out else 6)
    assert [results["loss"], results["choice"]] == pytest.approx(
        [logged["eval_loss"], logged["eval_accuracy"]], abs=1e-4
    )
    assert measure(tmp_path / "page.html", "all('.worst img').length") == results["rows"]
    assert json.loads(cli("evaluate", colours / "train", "--model", "run").out)["trained_rows"] == (
        9 if held_out else 12
    )

    cli("generate", "--model", "run", "--data", colours / "val/red", "--predictions", "new.jsonl")
    record = read_jsonl("new.jsonl")[0]
    stock = pipeline("image-classification", "run")(record["media"][0])
    assert record["probabilities"] == pytest.approx({one["label"]: one["score"] for one in stock}, abs=1e-4)
    assert cli("generate", "--model", "run", "--image", record["media"][0]).out.strip() == stock[0]["label"]
    assert "takes no prompt" in cli(
        "generate", "--model", "run", "--image", record["media"][0], "--prompt", "?", status=1
    )


@FAMILIES
def test_moments(family, cli, says, request, tmp_path):
    model = request.getfixturevalue(family)
    (data := tmp_path / "charades").mkdir()
    for split, frames in (("train", 40), ("test", 81)):
        write_video(data / f"{split}1.mp4", frames)
        (data / f"charades_sta_{split}.txt").write_text(f"{split}1 1.0 3.0##someone waves\n")
    cli("train", "--model", model, "--data", data, "--output-dir", "run", "--training-steps", 1, "--max-frames", 5)

    says("[1, 2]", model)
    for max_frames in (5, 6):
        cli("inspect", data, "--model", "run", "--split", "test", "--max-frames", max_frames, "--html", "rows.html")
        tags = measure(tmp_path / "rows.html", "all('.tag').map(one => one.textContent.split(' '))")
        assert [int(tag[0]) for tag in tags] == list(range(max_frames))
        printed = cli("evaluate", "--model", "run", "--max-frames", max_frames, "--html", "page.html")
        (record,), times = read_jsonl("predictions.jsonl"), [float(tag[2]) for tag in tags]
        start, end = (times[0] + times[1]) / 2, (times[2] + times[3]) / 2
        assert (record["prediction_seconds"], record["answer_seconds"]) == (pytest.approx([start, end]), [1, 3])
        assert json.loads(printed.out)["temporal_iou"] == pytest.approx((3 - max(start, 1)) / (end - min(start, 1)))
    asked = ("generate", "--model", "run", "--max-frames", 6, "--caption", "someone waves")
    cli(*asked, "--data", data / "test1.mp4", "--predictions", "new.jsonl")
    (new,) = read_jsonl("new.jsonl")
    assert (new["prompt"], new["prediction_seconds"]) == (record["prompt"], record["prediction_seconds"])
    assert f"{start:g} s to {end:g} s" in cli(*asked, "--video", data / "test1.mp4")
    assert "takes a caption" in cli(*asked[:3], "--video", data / "test1.mp4", status=1)


def test_a_mixture_of_labels_is_scored_by_kind(cli, colours, plm_folder, tmp_path):
    sources = (colours, scenes.coco(tmp_path / "coco"))
    trained = cli("train", "--model", plm_folder, "--data", *sources, "--output-dir", "run", "--training-steps", 1)
    assert "The split val is held out" in trained
    cli("evaluate", "--model", "run", "--data", *sources, "--max-new-tokens", 2)
    assert [("/val" in record["media"][0]) for record in read_jsonl("predictions.jsonl")] == [True] * 9
    named = json.loads(cli("evaluate", "--model", "run", "--metrics", "choice", "iou", "--max-new-tokens", 2).out)
    assert named["choice_rows"] == 6
    new = ("--data", colours / "val/red/4.png", "--predictions", "new.jsonl")
    cli("generate", "--model", "run", "--prompt", "Which class is this?", *new)
    assert read_jsonl("new.jsonl")[0]["probabilities"].keys() == COLOURS.keys()


def test_objects_whose_classes_are_numbers_are_named_or_refused(plm_folder, media):
    processor = PLMProcessor.from_pretrained(plm_folder)
    objects = {"bbox": List(List(Value("float32"))), "category": List(ClassLabel(names=["cat", "mug"]))}
    rows = Dataset.from_list(
        [{"image": str(media / "coffee.jpg"), "objects": {"bbox": [[9, 9, 20, 20]], "category": [1]}}],
        features=Features({"image": Value("string"), "objects": objects}),
    )
    assert "mug [" in processor.tokenizer.decode(rows.map(processor.encode_batch, batched=True)[0]["input_ids"])
    with pytest.raises(DataError, match=r"objects\.category holds the integer 1.*prepare_dataset"):
        PLMCollator(processor)([rows[0]])


def test_a_stream_of_moments_takes_their_reward_and_choice_passes_over_them(cli, config, plm_folder, media, tmp_path):
    moment = {"video": str(media / "a.mp4"), "sentence": "It moves.", "intervals": [[0, 0.5]]}
    data = write_jsonl(tmp_path / "moments.jsonl", [moment])
    settings = {"objective": "grpo", "rewards": ["temporal_iou"], "max_new_tokens": 2, "training_steps": 1}
    assert train(config(data=data, streaming=True, stream_buffer=2, **settings)).steps == 1
    rows = [moment, {"image": str(media / "coffee.jpg"), "label": "mug"}]
    evaluate(EvaluateConfig(model=plm_folder, data=rows, metrics=["choice"], max_new_tokens=2))
    assert [record.get("choice") is not None for record in read_jsonl("predictions.jsonl")] == [False, True]


def test_a_named_metric_keeps_to_the_rows_of_its_label(config, media, tmp_path):
    # Whichever class the model gives this image, one of the two rows is right.
    rows = [{"image": str(media / "coffee.jpg"), "label": name} for name in ("mug", "cup")]
    rows.append({"question": "Why?", "answer": "So."})
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    result = train(config(data=data, eval_data=data, metrics=["choice"], max_new_tokens=2, training_steps=1))
    scores = evaluate(EvaluateConfig(model=result.output_dir))
    assert (result.metrics["eval_choice"], scores["choice"], scores["choice_rows"]) == (0.5, 0.5, 2)


def test_a_class_with_underscores_may_be_written_with_spaces(plm_folder, says, media):
    rows = [{"image": str(media / "coffee.jpg"), "label": name} for name in ("tea_pot", "mug")]
    chooser = Chooser(PLMProcessor.from_pretrained(plm_folder))
    spellings = chooser.spellings(Annotation("class", options=["tea_pot", "mug"]), [])
    texts = {PLMProcessor.from_pretrained(plm_folder).decode(one.ids).strip(): one.name for one in spellings}
    assert texts["Tea pot."] == texts["tea_pot."] == "tea_pot"
    for reply in ("Tea pot", "It is a tea pot.", "It is a tea_pot."):
        says(reply, plm_folder)
        evaluate(EvaluateConfig(model=plm_folder, data=rows, likelihood=False))
        assert [record["choice"] for record in read_jsonl("predictions.jsonl")] == [1, 0]
