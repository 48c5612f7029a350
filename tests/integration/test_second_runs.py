"""A model's task lasts through later runs, and through every way of training it."""

import json
import math
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import scenes
import torch
from datasets import Dataset
from helpers import read_jsonl, write_jsonl
from PIL import Image
from transformers import Trainer, TrainingArguments

from hf_plm import (
    EvaluateConfig,
    PLMCollator,
    PLMProcessor,
    PLMTrainer,
    UsageError,
    evaluate,
    generate,
    load_model,
    prepare_dataset,
    train,
)
from hf_plm.core.annotation import TaskDefaults
from hf_plm.models.quantization import quantizable_layers, require_to_survive_4_bits, rounded_weight
from hf_plm.rows.json_labels import JSON_PROMPT
from hf_plm.rows.labels import CLASS_PROMPT, OBJECTS_PROMPT

CLASSES, ASKED = ("blue", "green", "red"), "What colour?"


def task_of(folder):
    return PLMProcessor.from_pretrained(folder).task_defaults


def text_of(processor, example):
    return processor.tokenizer.decode(example["input_ids"])


@pytest.fixture
def labelled(tmp_path):
    for name in CLASSES:
        Image.new("RGB", (20, 20), name).save(tmp_path / f"{name}.png")
    return [{"image": str(tmp_path / f"{name}.png"), "label": name} for name in CLASSES]


@pytest.fixture
def first(config, labelled):
    return str(train(config("first", data=labelled, prompt=ASKED, training_steps=1)).output_dir)


SECOND_ROWS = {
    "fewer classes": lambda rows: {"data": rows[:2]},
    "a stream": lambda rows: {"data": write_jsonl(Path("rows.jsonl"), rows[:2]), "streaming": True},
    "dpo": lambda rows: {
        "data": [{"image": row["image"], "chosen": row["label"], "rejected": "grey"} for row in rows],
        "objective": "dpo",
    },
    "grpo": lambda rows: {"data": rows[:2], "objective": "grpo", "rewards": ["exact_match"], "max_new_tokens": 2},
    "other questions": lambda rows: {"data": [{"question": one, "answer": "So."} for one in ("Why?", "How?")]},
}


@pytest.mark.parametrize("name", SECOND_ROWS)
def test_a_second_run_keeps_the_question_and_the_classes(name, config, first, labelled):
    second = train(config(model=first, training_steps=1, **SECOND_ROWS[name](labelled))).output_dir
    assert task_of(second) == TaskDefaults(ASKED, kind="class", classes=CLASSES)
    processor = PLMProcessor.from_pretrained(second)
    (answer,) = generate(load_model(second), processor, [{"image": labelled[0]["image"]}], return_details=True)
    assert sorted(answer.details["probabilities"]) == list(CLASSES)


def test_a_second_run_trains_and_scores_under_the_question_of_the_first(config, first, labelled, tmp_path):
    settings = {"model": first, "data": labelled[:2], "eval_data": write_jsonl(tmp_path / "held.jsonl", labelled[2:])}
    left_out = train(config(training_steps=1, **settings))
    given = train(config("given", training_steps=1, prompt=ASKED, **settings))
    other = train(config("other", training_steps=1, prompt=CLASS_PROMPT, **settings))
    assert left_out.metrics["loss"] == given.metrics["loss"] != other.metrics["loss"]
    assert task_of(other.output_dir).prompt == CLASS_PROMPT
    scored = evaluate(EvaluateConfig(model=left_out.output_dir, generate=False))
    assert scored["loss"] == pytest.approx(left_out.metrics["eval_loss"], abs=1e-5)


def test_every_way_to_prepare_asks_the_models_question_of_its_own_task_alone(first, labelled, cli, tmp_path):
    processor, image = PLMProcessor.from_pretrained(first), labelled[0]["image"]
    others = [
        {"image": image, "caption": "A square."},
        {"image": image, "answer": {"colour": "blue"}},
        {"image": image, "objects": [{"label": "dot", "bbox": [1, 1, 5, 5]}]},
    ]
    rows = [*labelled[:1], *others]
    asked = [ASKED in text_of(processor, example) for example in prepare_dataset(rows, processor)]
    assert asked == [True, False, False, False]
    mapped = Dataset.from_list(labelled).map(processor.encode_batch, batched=True)
    assert ASKED in text_of(processor, mapped[0])
    assert ASKED in processor.tokenizer.decode(PLMCollator(processor)(labelled)["input_ids"][0])
    assert ASKED in cli("inspect", write_jsonl(tmp_path / "rows.jsonl", labelled), "--model", first)


def test_rows_of_another_task_replace_it(config, first, tmp_path):
    second = train(config(model=first, data=scenes.voc(tmp_path / "voc"), training_steps=1)).output_dir
    assert task_of(second) == TaskDefaults(OBJECTS_PROMPT, kind="objects")


def test_settings_that_prepared_rows_did_not_take_are_not_remembered(config, labelled, plm_folder, tmp_path):
    rows = prepare_dataset(labelled, PLMProcessor.from_pretrained(plm_folder))
    run = train(config(data=rows, prompt=ASKED, system="Unseen.", training_steps=1)).output_dir
    assert task_of(run) == TaskDefaults(CLASS_PROMPT, kind="class", classes=CLASSES)


@pytest.mark.parametrize("form", ["mapped", "raw", "stream"])
def test_plm_trainer_saves_the_task(form, labelled, plm_folder, tmp_path):
    processor, options = PLMProcessor.from_pretrained(plm_folder), {"prompt": ASKED, "system": "Sort."}
    rows = Dataset.from_list(labelled)
    if form == "mapped":  # The first row has no label, and must not decide the column's type.
        mixed = Dataset.from_list([{"image": labelled[0]["image"], "label": None, "answer": "x"}, *labelled])
        rows = mixed.map(processor.encode_batch, batched=True, batch_size=1, fn_kwargs=options).skip(1)
    trainer = PLMTrainer(
        model=load_model(plm_folder),
        args=TrainingArguments(tmp_path / "run", max_steps=2, save_steps=2, report_to=[]),
        data_collator=PLMCollator(processor, **options),
        train_dataset=rows.to_iterable_dataset() if form == "stream" else rows,
    )
    trainer.train()
    trainer.save_model()
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        assert task_of(folder) == TaskDefaults(ASKED, kind="class", classes=CLASSES)
        assert PLMProcessor.from_pretrained(folder).tokenizer.default_system == "Sort."
    assert processor.task_defaults == TaskDefaults()


def test_a_model_has_room_for_its_longest_answer(cli, config, labelled, plm_folder, tmp_path):
    tokenizer = PLMProcessor.from_pretrained(plm_folder).tokenizer
    answer = {"lines": [f"line {number}" for number in range(60)]}
    length = len(tokenizer.encode(json.dumps(answer), add_special_tokens=False))
    rows = [{"image": row["image"], "answer": answer} for row in labelled]
    run = train(config(data=rows, training_steps=1, max_length=2048)).output_dir
    room = task_of(run).max_new_tokens
    assert 256 < length < room < 2 * length and f"max_new_tokens={room}" in (run / "README.md").read_text()
    cli("generate", "--model", run, "--data", labelled[0]["image"], "--predictions", "new.jsonl")
    assert f"reached max_new_tokens, {room}" in cli("generate", "--model", run, "--image", labelled[0]["image"])
    assert read_jsonl("new.jsonl")[0]["stop_reason"] == "length"
    (completion,) = generate(load_model(run), PLMProcessor.from_pretrained(run), ["Why?"], return_details=True)
    assert len(completion.ids) == room


def test_a_template_for_options_is_remembered_from_prepared_rows(cli, config, labelled, plm_folder):
    template = "Q: {question}\n{options}\nPick one."
    rows = [{"question": one, "options": ["So", "Not so"], "answer": "A"} for one in ("Why?", "How?")]
    prepared = prepare_dataset(rows, PLMProcessor.from_pretrained(plm_folder), prompt=template)
    first = train(config("first", data=prepared, training_steps=1)).output_dir
    second = train(config(model=first, data=rows[:1], training_steps=1)).output_dir
    assert task_of(first) == task_of(second) == TaskDefaults(template, kind="options")
    assert "lays out a row's options" in cli("generate", "--model", first, "--image", labelled[0]["image"], status=1)


def test_a_row_with_a_class_leaves_the_other_questions_open(first, labelled):
    questions = [labelled[0], {"image": labelled[0]["image"], "question": "Describe it."}, "Why?"]
    processor = PLMProcessor.from_pretrained(first)
    answers = generate(load_model(first), processor, questions, max_new_tokens=2, return_details=True)
    assert ["probabilities" in answer.details for answer in answers] == [True, False, False]


@pytest.mark.parametrize("form", ["prepared", "spelt out"])
def test_held_out_labels_are_asked_the_question_of_the_training_rows(form, config, labelled, plm_folder, tmp_path):
    data = prepare_dataset(labelled[:2], PLMProcessor.from_pretrained(plm_folder), prompt=ASKED)
    if form == "spelt out":
        data = [{"image": row["image"], "question": ASKED, "answer": row["label"]} for row in labelled[:2]]
    held_out = write_jsonl(tmp_path / "held.jsonl", labelled[2:])
    result = train(config(data=data, eval_data=held_out, training_steps=1))
    for settings in ({}, {"data": held_out}):
        scored = evaluate(EvaluateConfig(model=result.output_dir, generate=False, **settings))
        assert scored["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
        assert read_jsonl("predictions.jsonl")[0]["question"] == ASKED


def test_a_folder_of_splits_as_eval_data_gives_its_held_out_one(config, labelled, tmp_path):
    run = train(config(data=labelled, eval_data=scenes.coco(tmp_path / "coco"), training_steps=1)).output_dir
    evaluate(EvaluateConfig(model=run, generate=False))
    assert ["val2017" in record["media"][0] for record in read_jsonl("predictions.jsonl")] == [True] * 3


def test_a_grpo_run_on_classes_is_evaluated_as_it_was_logged(config, first, labelled, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", labelled)
    settings = {"objective": "grpo", "rewards": ["choice"], "max_new_tokens": 2, "training_steps": 1}
    result = train(config(model=first, data=data, eval_data=data, **settings))
    assert evaluate(EvaluateConfig(model=result.output_dir))["choice"] == result.metrics["eval_choice"]


def test_a_processor_keeps_its_classes_only_beside_its_own_weights(cli, first, tmp_path):
    processor = PLMProcessor.from_pretrained(first, max_tiles=2)
    for folder in (first, tmp_path / "elsewhere"):
        processor.save_pretrained(folder)
    cli("convert", first, "converted", "--to", "transformers")
    assert [task_of(one).classes for one in (first, "converted", "elsewhere")] == [CLASSES, CLASSES, ()]


def labels_of_three_kinds(labelled):
    images = [row["image"] for row in labelled]
    documents = [{"image": image, "answer": {"colour": "?"}} for image in images]
    return documents, [{"image": image, "objects": [{"label": "dot", "bbox": [1, 1, 5, 5]}]} for image in images]


def test_a_question_serves_only_the_labels_that_it_was_asked_of(config, labelled):
    documents, objects = labels_of_three_kinds(labelled)
    plain = [{"image": row["image"], "answer": row["label"]} for row in labelled]
    rows = [documents[0], objects[0], labelled[0], {"image": labelled[0]["image"], "caption": "A square."}]
    for name, data, expected in (
        ("json", documents, [True, False, False, False]),
        ("plain", plain, [False, False, True, True]),
        ("mixed", objects + labelled, [False, True, True, False]),
    ):
        first = train(config(name, data=data, prompt=ASKED, training_steps=1)).output_dir
        second = train(config(f"{name}-2", model=first, data=data, training_steps=1)).output_dir
        for processor in map(PLMProcessor.from_pretrained, (first, second)):
            assert [ASKED in text_of(processor, one) for one in prepare_dataset(rows, processor)] == expected, name


def test_held_out_labels_of_other_kinds_keep_their_own_questions(config, labelled, tmp_path):
    documents, objects = labels_of_three_kinds(labelled)
    held_out = write_jsonl(tmp_path / "held.jsonl", [documents[0], objects[0], labelled[0]])
    result = train(config(data=documents, eval_data=held_out, training_steps=1))
    scored = evaluate(EvaluateConfig(model=result.output_dir, generate=False))
    assert scored["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
    assert [one["question"] for one in read_jsonl("predictions.jsonl")] == [JSON_PROMPT, OBJECTS_PROMPT, CLASS_PROMPT]


def test_a_new_prompt_or_free_answers_change_the_task(config, first, labelled):
    aligned = train(config("dpo", model=first, prompt="New?", training_steps=1, **SECOND_ROWS["dpo"](labelled)))
    assert task_of(aligned.output_dir) == TaskDefaults("New?", kind="class", classes=CLASSES)
    free = train(
        config(model=first, data=[{"image": one["image"], "answer": "So."} for one in labelled], training_steps=1)
    )
    assert task_of(free.output_dir) == TaskDefaults(ASKED, also_for=("text",))


def test_a_stock_trainers_model_does_not_choose_among_the_classes_that_it_began_with(first, labelled, tmp_path):
    processor = PLMProcessor.from_pretrained(first)
    rows = prepare_dataset([row | {"label": "cat"} for row in labelled], processor)
    arguments = TrainingArguments(tmp_path / "stock", max_steps=1, save_strategy="no", report_to=[])
    trainer = Trainer(load_model(first), arguments, PLMCollator(processor), rows, processing_class=processor)
    trainer.train()
    trainer.save_model()
    assert task_of(tmp_path / "stock") == TaskDefaults(ASKED, kind="class")


def test_boxes_and_the_system_text_are_read_as_in_the_first_run(cli, config, labelled, plm_folder, tmp_path):
    row = {"image": labelled[0]["image"], "objects": [{"label": "dot", "bbox": [2, 4, 6, 8]}]}
    data, answer = write_jsonl(tmp_path / "rows.jsonl", [row]), "dot [100,200,300,400]"
    first = train(config("first", data=data, box_format="xyxy", system="Find.", training_steps=1)).output_dir
    second = train(config(model=first, data=data, eval_data=data, training_steps=1)).output_dir
    assert answer in cli("inspect", data, "--model", second)
    cli("generate", "--model", second, "--data", data, "--predictions", "new.jsonl", "--max-new-tokens", 2)
    cli("evaluate", "--model", plm_folder, "--run", second, "--max-new-tokens", 2)
    for (record,) in map(read_jsonl, ("new.jsonl", "predictions.jsonl")):
        assert record["answers"] == [answer] and "Find." in record["prompt"]


def test_answers_that_were_chosen_among_other_classes_are_not_kept(cli, first, labelled):
    arguments = ("generate", "--model", first, "--data", labelled[0]["image"], "--predictions", "new.jsonl")
    cli(*arguments)
    processor = PLMProcessor.from_pretrained(first)
    processor.task_defaults = processor.task_defaults._replace(classes=("cat", "dog"))
    processor.save_pretrained(first)
    assert "--overwrite" in cli(*arguments, status=1)


def test_captions_alone_replace_a_task(config, first, labelled):
    captions = [{"image": row["image"], "caption": "A colour."} for row in labelled]
    task = task_of(train(config("second", model=first, data=captions, training_steps=1)).output_dir)
    assert (task.prompt, task.kind, task.classes) == (None, "", ())


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_qlora_on_a_qlora_run_starts_from_the_model_that_was_trained(config, labelled, objective):
    rows = [{"image": row["image"], "prompt": "Colour?", "chosen": row["label"], "rejected": "No."} for row in labelled]
    settings = {"data": rows, "eval_data": rows, "score_trained_rows": True, "lora_rank": 4, "load_in_4bit": True}
    first = train(config("first", training_steps=2, learning_rate=1e-2, **settings))
    settings |= {"model": first.output_dir, "objective": objective, "learning_rate": 1e-12}
    for steps in (1, 2):
        second = train(config("second", training_steps=steps, resume=steps > 1, **settings))
        assert objective == "sft" or second.metrics["loss"] == pytest.approx(math.log(2), abs=1e-4)  # its reference too
        scored = evaluate(EvaluateConfig(model=second.output_dir, data=rows, objective="sft", generate=False))
        assert scored["loss"] == pytest.approx(first.metrics["eval_loss"], abs=1e-4)


QLORA = {"lora_rank": 4, "load_in_4bit": True, "training_steps": 1}


def test_qlora_on_a_qlora_model_from_the_hub_starts_from_the_model_that_was_trained(config, hub, plm_folder):
    shutil.copytree(plm_folder, hub.root / "owner/base")
    first = train(config("first", model="owner/base", learning_rate=1e-3, push_to_hub="owner/first", **QLORA))
    expected = load_model(first.output_dir).state_dict()
    shutil.rmtree(first.output_dir)
    second = train(config("second", model="owner/first", learning_rate=1e-12, **QLORA))
    torch.testing.assert_close(load_model(second.output_dir).state_dict(), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "change", [{"lora_rank": 2}, {"lora_targets": ["vision", "language"]}, {"lora_rank": 0, "freeze": ["language"]}]
)
def test_4_bits_that_would_round_away_a_qlora_run_are_refused(config, change):
    first = train(config("first", **QLORA)).output_dir
    for model in (first, first / "adapter"):
        with pytest.raises(UsageError, match=r"round away what it learned\..*lora_rank 4, lora_alpha 8"):
            train(config("second", model=model, **QLORA | change))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_so_are_they_for_such_a_model_without_its_adapter(cli, config, model, processor, data_file, precision):
    settings = QLORA | {"learning_rate": 2e-4, "precision": precision}
    first = train(config("first", **settings), model=model, processor=processor).output_dir
    with pytest.raises(UsageError, match="round away what it learned"):
        train(config("second", **settings), model=model, processor=processor)
    cli("convert", first, "plain", "--to", "transformers", "--dtype", precision)
    later = train(config("later", model=first, lora_rank=2, training_steps=1, learning_rate=2e-4)).output_dir
    for trained in ("plain", later):
        assert "round away" in cli("evaluate", data_file, "--model", trained, "--load-in-4bit", status=1)
        with pytest.raises(UsageError, match="round away what it learned"):
            train(config("second", model=trained, **settings))


@pytest.mark.parametrize("size", [0.001, 0.03, 0.05, 0.07, 0.1, 0.15, 0.3])
def test_4_bits_are_refused_about_where_they_would_lose_an_update(model, size):
    torch.manual_seed(0)
    kept = whole = 0
    for layer in quantizable_layers(model).values():
        base = rounded_weight(layer, torch.device("cpu"), torch.float32)
        layer.weight.data = base + (update := torch.randn_like(base) * size * base.std())
        kept += ((rounded_weight(layer, torch.device("cpu"), torch.float32) - base) * update).sum()
        whole += update.square().sum()
    with pytest.raises(UsageError, match="round away") if kept / whole < 0.85 else nullcontext():
        require_to_survive_4_bits(model, "it")


def test_a_plain_adapter_on_4_bit_weights_may_be_evaluated_in_4_bits(config, data_file):
    first = train(config("first", learning_rate=2e-4, **QLORA)).output_dir
    settings = {"lora_rank": 4, "training_steps": 1, "learning_rate": 2e-4, "save_dtype": "bf16"}
    second = train(config("second", model=first / "adapter", **settings)).output_dir
    scored = partial(EvaluateConfig, model=second, data=data_file, generate=False)
    assert evaluate(scored(load_in_4bit=True))["loss"] == pytest.approx(evaluate(scored())["loss"], rel=1e-3)


def test_qlora_on_an_upload_whose_base_stayed_behind_is_refused(config, hub):
    train(config("first", push_to_hub="owner/first", **QLORA))
    with pytest.raises(UsageError, match="finds its base; or turn load_in_4bit off"):
        train(config("second", model="owner/first", **QLORA))


def test_weights_that_are_still_exactly_those_of_4_bits_may_be_quantised_again(config):
    first = train(config("first", load_in_4bit=True, freeze=["vision", "language"], training_steps=1)).output_dir
    assert train(config("second", model=first, **QLORA)).steps == 1
