"""Each source of labels gives its own held-out split, whatever it stands beside."""

import csv
import json
import shutil

import openpyxl
import pytest
import scenes
from datasets import Dataset
from helpers import read_jsonl, write_jsonl
from PIL import Image

from hf_plm import DataError, EvaluateConfig, UsageError, evaluate, train


@pytest.fixture
def image(tmp_path):
    """Makes one that is like no other."""
    made = []

    def make(name):
        (path := tmp_path / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (len(made), 0, 0)).save(path)
        made.append(path)
        return str(path)

    return make


@pytest.fixture
def sources(image, tmp_path):
    """The names of the images that must be scored start with `held`."""
    for name, split in (("a", "val"), ("b", "test")):
        for label in ("cat", "dog"):
            image(f"{name}/train/{label}/trained"), image(f"{name}/{split}/{label}/held_{name}")
    rows = [{"image": image(f"alone_{label}"), "label": label} for label in ("cat", "dog")]
    return tmp_path / "a", tmp_path / "b", write_jsonl(tmp_path / "alone.jsonl", rows)


def scored():
    return [record["media"][0].rpartition("/")[2].removesuffix(".png") for record in read_jsonl("predictions.jsonl")]


HELD_OUT = ["held_a", "held_a", "held_b", "held_b"]


@pytest.mark.parametrize("settings", [{}, {"streaming": True, "stream_buffer": 2}, {"score_trained_rows": True}])
def test_a_mixture_holds_out_each_sources_own_split(config, sources, settings):
    given = config(data=list(sources), training_steps=1, **settings)
    result = train(given)
    for of_the_run in (EvaluateConfig(model=result.output_dir, generate=False), given):
        assert evaluate(of_the_run)["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
        assert scored() == HELD_OUT
    resumed = train(config(data=list(sources), training_steps=2, resume=True, **settings))
    assert resumed.steps == 2 and resumed.metrics["eval_loss"] != result.metrics["eval_loss"]


def test_sources_to_score_give_together_what_each_gives_alone(config, sources, image):
    rows = [{"image": image("other"), "label": "cat"}]
    result = train(config(data=rows, eval_data=list(sources), training_steps=1))
    for data in ({}, {"data": list(sources)}):
        results = evaluate(EvaluateConfig(model=result.output_dir, generate=False, **data))
        assert results["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
        assert scored() == [*HELD_OUT, "alone_cat", "alone_dog"]


def test_the_other_commands_take_the_same_splits(cli, sources, plm_folder):
    report = json.loads(cli("check", *sources, "--model", plm_folder, "--json").out)
    assert (report["rows"]["kept"], report["held_out"]["rows"]["kept"]) == (6, 4)
    assert "--split per-source" in cli("prepare", *sources, "--model", plm_folder, "--output-dir", "training")
    cli("prepare", *sources, "--model", plm_folder, "--output-dir", "held", "--split", "per-source")
    evaluate(EvaluateConfig(model=plm_folder, data="held", generate=False))
    assert scored() == HELD_OUT
    of_each = ("--model", plm_folder, "--split", "per-source")
    cli("generate", "--data", *sources, *of_each, "--max-new-tokens", 1, "--overwrite")
    assert scored() == HELD_OUT and "trained" not in cli("inspect", *sources, *of_each)


def test_per_source_is_refused_where_no_source_has_a_split(config, sources):
    with pytest.raises(UsageError, match="no source has one of validation, val"):
        train(config(data=sources[2], eval_split="per-source", training_steps=1))


def in_a_column(path, splits):
    with path.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label", "split"), *((*row, name) for name, row in splits.items())])
    return path.with_suffix(".csv")


def in_sheets(path, splits):
    book = openpyxl.Workbook()
    for name, row in splits.items():
        (sheet := book.create_sheet(name)).append(("image", "label"))
        sheet.append(row)
    book.save(path.with_suffix(".xlsx"))
    return path.with_suffix(".xlsx")


def in_lists(path, splits):
    lists = {name.lower(): [{"image": image, "label": label}] for name, (image, label) in splits.items()}
    path.with_suffix(".json").write_text(json.dumps(lists))
    return path.with_suffix(".json")


def as_rows(_, splits):
    return [{"image": image, "label": label, "split": name} for name, (image, label) in splits.items()]


def as_dataset(path, splits):
    return Dataset.from_list(as_rows(path, splits))


def in_parquet(path, splits):
    as_dataset(path, splits).to_parquet(path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


@pytest.mark.parametrize("names", [("Test", "Train", "Val"), ("test2017", "train2017", "val2017")])
@pytest.mark.parametrize("write", [in_a_column, in_sheets, in_lists, in_parquet, as_rows, as_dataset])
def test_a_split_within_a_source_is_held_out(write, names, config, image, tmp_path):
    splits = {name: (image(one), "cat") for name, one in zip(names, ("last", "trained", "held"), strict=True)}
    data = write(tmp_path / "rows", splits)
    result = train(config(data=data, training_steps=1))
    results = evaluate(EvaluateConfig(model=result.output_dir, data=data, generate=False))
    assert scored() == ["held"] and results["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)


def test_a_split_is_held_out_whole_however_its_rows_begin_or_spell_it(config, image, tmp_path):
    rows = [{"image": image("trained"), "label": "cat"}, *[{"image": image("blank"), "split": "val"}] * 20]
    rows += [{"image": image(one), "label": "cat", "split": one} for one in ("test", "val", "valid", "Validation")]
    run = train(config(data=write_jsonl(tmp_path / "rows.jsonl", rows), on_error="skip", training_steps=1)).output_dir
    evaluate(EvaluateConfig(model=run, generate=False))
    assert scored() == ["val", "valid", "Validation"]


@pytest.mark.parametrize("settings", [{}, {"eval_share": 0.5}, {"split": "train"}])
def test_a_run_is_scored_on_another_split_of_its_data(config, sources, image, settings):
    image("a/test/cat/last"), image("a/test/dog/last")
    run = train(config(data=sources[0], training_steps=1, **settings)).output_dir
    evaluate(EvaluateConfig(model=run, split="test", generate=False))
    assert scored() == ["last", "last"]


def test_a_split_is_passed_over_if_it_has_no_labels_but_not_if_they_are_bad(plm_folder, image):
    rows = [{"image": image(one), "label": "cat", "split": one} for one in ("train", "test")]
    held_out = {"image": image("val"), "split": "val"}
    evaluate(EvaluateConfig(model=plm_folder, data=[*rows, held_out], generate=False))
    assert scored() == ["test"]
    with pytest.raises(DataError, match="not one class"):
        evaluate(EvaluateConfig(model=plm_folder, data=[*rows, held_out | {"label": ["a", "b"]}], generate=False))


def class_folders(folder, image):
    image("data/train/cat/a"), image("data/train/dog/b"), image("data/test/c")


def table(folder, image):
    (folder / "train.csv").write_text(f"image,label\n{image('a')},cat\n")
    (folder / "test.csv").write_text(f"image\n{image('b')}\n")


def competition(folder, image):
    table(folder, image)
    (folder / "test.csv").write_text(f"image,label\n{image('b')},-1\n{image('c')},?\n")
    (folder / "sample_submission.csv").write_text(f"image,label\n{image('b')},cat\n")


def no_objects(folder, _):
    content = scenes.coco_content() | {"annotations": []}
    (scenes.coco(folder) / "annotations/instances_val2017.json").write_text(json.dumps(content))


def coco(folder, _):
    (scenes.coco(folder) / "annotations/instances_val2017.json").write_text(
        json.dumps({name: one for name, one in scenes.coco_content().items() if name != "annotations"})
    )


def yolo(folder, _):
    shutil.rmtree(scenes.yolo(folder) / "valid/labels")


def voc(folder, _):
    (scenes.voc(folder) / "ImageSets/Main/train.txt").write_text("a\nc\n")
    (folder / "Annotations/b.xml").unlink()


def json_beside(folder, image):
    image("data/train/a"), image("data/test/b")
    (folder / "train/a.json").write_text('{"shop": "Mugs", "total": "4.50"}')


@pytest.mark.parametrize("write", [class_folders, table, competition, no_objects, coco, yolo, voc, json_beside])
def test_train_rows_are_never_scored_for_a_held_out_split_without_labels(write, config, plm_folder, image, tmp_path):
    (data := tmp_path / "data").mkdir()
    write(data, image)
    assert "eval_loss" not in train(config(data=data, training_steps=1)).metrics
    with pytest.raises(DataError, match=r"no labels were found for the split (test|val)"):
        evaluate(EvaluateConfig(model=plm_folder, data=data, generate=False))
    with pytest.raises(DataError, match=r"no labels were found for the split (test|val)"):
        train(config("other", eval_data=data, training_steps=1))
    assert evaluate(EvaluateConfig(model=plm_folder, data=data, split="train", generate=False))["loss"] > 0


def test_a_real_class_is_no_filler_however_many_of_its_rows_come_first(cli, plm_folder, image, tmp_path):
    labels = ["none"] * 1001 + ["scratch"]
    rows = [
        {"image": path, "label": one, "split": name}
        for name in ("train", "val")
        for path in [image(name)]
        for one in labels
    ]
    report = json.loads(cli("check", write_jsonl(tmp_path / "rows.jsonl", rows), "--model", plm_folder, "--json").out)
    assert report["held_out"]["rows"]["kept"] == len(labels)


def test_check_reports_both_if_the_data_to_score_has_no_labels(cli, plm_folder, sources, image):
    class_folders(None, image)
    printed = cli("check", sources[0], "--eval-data", "data", "--model", plm_folder, status=1)
    assert "2 rows read" in printed and "no labels were found for the split test" in printed


def test_a_mixture_is_scored_without_a_source_whose_split_has_no_labels(config, sources, image, tmp_path):
    class_folders(None, image)
    data = [tmp_path / "data", sources[0]]
    result = train(config(data=data, training_steps=1))
    results = evaluate(EvaluateConfig(model=result.output_dir, data=data, generate=False))
    assert scored() == ["held_a", "held_a"] and results["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)


def test_rows_with_questions_hold_out_a_split_only_beside_labels(config, sources, image, tmp_path):
    rows = [
        {"image": image(f"asked_{one}"), "question": "Why?", "answer": "So.", "split": one} for one in ("train", "dev")
    ]
    asked = write_jsonl(tmp_path / "asked.jsonl", rows)
    assert "eval_loss" not in train(config(data=asked, training_steps=1)).metrics
    run = train(config(data=[asked, sources[0]], training_steps=1, overwrite=True)).output_dir
    evaluate(EvaluateConfig(model=run, generate=False))
    assert scored() == ["asked_dev", "held_a", "held_a"]


def test_coco_results_have_the_ids_of_the_held_out_file(plm_folder, says, tmp_path):
    file = (data := scenes.coco(tmp_path / "coco")) / "annotations/instances_val2017.json"
    content = json.loads(file.read_text())
    for item, key in [
        *((one, "id") for one in content["categories"]),
        *((one, "category_id") for one in content["annotations"]),
    ]:
        item[key] += 100
    file.write_text(json.dumps(content))
    says("mug [250,250,750,750]", plm_folder)
    evaluate(EvaluateConfig(model=plm_folder, data=data, coco_results="found.json"))
    mug = next(one["id"] for one in content["categories"] if one["name"] == "mug")
    assert {one["category_id"] for one in json.loads((tmp_path / "found.json").read_text())} == {mug}


def test_a_runs_config_is_evaluated_with_the_box_format_that_it_inherited(config, image, tmp_path):
    rows = [{"image": image(name), "objects": [{"label": "dot", "bbox": [4, 4, 9, 9]}]} for name in "ab"]
    settings = {"data": rows[:1], "eval_data": rows[1:], "training_steps": 1}
    first = train(config(box_format="xyxy", **settings)).output_dir
    result = train(second := config(model=first, name="second", **settings))
    assert evaluate(second)["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
