"""Examples, their cache, the account of skipped rows, and prepared folders."""

import json
import logging
import pickle
import shutil
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from helpers import BYTE_VOCABULARY, photo, read_jsonl, turns, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from hf_plm import (
    DataError,
    PLMCollator,
    PLMProcessor,
    PLMTokenizer,
    UsageError,
    prepare_dataset,
    read_conversations,
    train,
)
from hf_plm.core.conversation import Conversation, Media, Message, conversations_in
from hf_plm.data.split import held_out_rows, linked_groups
from hf_plm.processor.example import Example


def image_row(name="a.png", *texts):
    return {"image": name, "conversations": turns(*texts or ("q", "a"))}


def test_mapping_by_hand_and_in_several_processes_gives_the_same(data_file, processor, examples):
    rows = read_conversations(data_file).select([1, *range(12)])  # text first: no media to infer types from
    by_hand = rows.map(processor.encode_batch, batched=True, batch_size=1, remove_columns=rows.column_names)
    assert set(by_hand["example_annotation"]) == {""}  # A batch cannot know that no later row has one.
    by_hand = by_hand.remove_columns("example_annotation")
    assert by_hand.to_list()[1:] == examples.to_list() == prepare_dataset(rows, processor, num_proc=2).to_list()[1:]


def test_examples_agree_with_the_tokenizer_and_do_not_grow_with_tiles(processor, media):
    row = image_row(media / "astronaut.jpg")
    many = replace(processor, max_tiles=36)
    (small,), (large,) = (prepare_dataset([row], one) for one in (processor, many))
    assert small["input_ids"] == large["input_ids"]
    sample = processor.tokenizer.encode_conversation(row["conversations"], "image", 37, 4)
    batch = PLMCollator(many)([large])
    assert batch["input_ids"][0].tolist() == sample.text_ids
    assert (batch["labels"][0] != -100).nonzero()[:, 0].tolist() == sample.response_pos


@given(
    names=st.lists(st.sampled_from(["astronaut.jpg", "coffee.jpg", "chelsea.jpg", "b.mp4"]), max_size=3),
    texts=st.lists(st.text(max_size=30) | st.just("a<|image|>"), min_size=2, max_size=6),
    settings=st.fixed_dictionaries(
        {
            "max_tiles": st.integers(1, 9),
            "pooling_ratio": st.integers(1, 3),
            "max_length": st.integers(230, 400),
            "tiling": st.sampled_from(["thumb+tile", "vanilla", "fit"]),
            "overflow": st.sampled_from(["refuse", "cut", "shrink"]),
            "conversation_format": st.sampled_from(["plm_sft", "warmup"]),
        }
    ),
)
def test_length_and_image_tokens_equal_what_is_collated(processor, media, names, texts, settings):
    processor = replace(processor, **settings)
    messages = tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts))
    attached = tuple(Media("video" if name.endswith("mp4") else "image", str(media / name)) for name in names)
    example = processor.encoder().try_encode(Conversation(messages, attached))
    if isinstance(example, DataError):
        assert example.cause == "too long" or not all(text.strip() for text in texts[1::2])
        return
    batch = PLMCollator(processor)([example])
    assert batch["input_ids"].shape[1] == example.length <= processor.max_length
    assert (batch["pixel_values"].shape[1] if names else 0) == example.num_tiles
    assert (
        batch["input_ids"] == processor.tokenizer.image_token_id
    ).sum() == example.num_tiles * processor.tokens_per_tile


def test_shrinking_keeps_the_text_with_as_many_tiles_as_fit(processor, media):
    rows = [image_row(media / "astronaut.jpg"), {"video": media / "a.mp4", "conversations": turns("q", "a")}]
    roomy = replace(processor, max_tiles=36, max_frames=32)
    text = prepare_dataset(rows, roomy)[0]["length"] - 37 * 4
    tight = replace(roomy, max_length=text + 11 * 4)
    with pytest.raises(DataError, match="shrink"):
        prepare_dataset(rows, tight)
    shrunk = prepare_dataset(rows, replace(tight, overflow="shrink"))
    assert shrunk["tiles"] == [10, 11]
    assert shrunk["shortened"] == ["fewer tiles or frames"] * 2


def test_the_cache_is_used_until_anything_changes(tmp_path, processor):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    file = write_jsonl(tmp_path / "rows.jsonl", [image_row()])

    def prepared(chosen=processor):
        examples = prepare_dataset(read_conversations(file), chosen)
        return examples.cache_files, examples[0]

    first = prepared()
    assert prepared(replace(processor, tokenizer=PLMTokenizer(BYTE_VOCABULARY))) == first
    assert prepared(replace(processor, max_tiles=1))[1]["tiles"] == 2
    larger = PLMTokenizer(BYTE_VOCABULARY)
    larger.add_tokens(["You"])
    assert prepared(replace(processor, tokenizer=larger))[1]["input_ids"] != first[1]["input_ids"]
    Image.new("RGB", (400, 100)).save(tmp_path / "a.png")
    assert prepared()[1]["pixel_values"] != first[1]["pixel_values"]
    with pytest.raises(DataError, match=r"row 1.*a\.png.*has changed.*Prepare the data again"):
        PLMCollator(processor)([first[1]])
    write_jsonl(file, [image_row("a.png", "q", "b")])
    assert prepared()[1]["labels"] != first[1]["labels"]


@pytest.fixture
def faulty(tmp_path):
    photo("coffee").resize((60, 60)).save(tmp_path / "a.png")
    rows = [
        image_row(),
        image_row("late.png"),
        {"foo": 1},
        image_row("a.png", "q", "a", "q" * 2000, "a"),
        image_row("a.png", "q", "a", "q"),
        image_row(),
    ]
    return write_jsonl(tmp_path / "rows.jsonl", rows)


def test_counts_add_up_with_several_processes_and_on_a_cache_hit(tmp_path, processor, faulty, caplog):
    processor = replace(processor, overflow="cut")
    for attempt, num_proc in enumerate([2, 2, None]):
        rejects = tmp_path / f"rejects-{attempt}.jsonl"
        caplog.clear()
        with caplog.at_level(logging.INFO, "hf_plm"):
            assert len(prepare_dataset(faulty, processor, num_proc, "skip", rejects=rejects)) == 4
        assert "6 rows read: 2 kept whole, 2 shortened (too long: 1, ends on a question: 1), 2 skipped" in caplog.text
        assert {(line["origin"][-5:], line["cause"]) for line in read_jsonl(rejects)} == {
            ("row 2", "missing image"),
            ("row 3", "unknown row format"),
        }


def test_skipping_in_two_steps_shares_a_rejects_file_and_hides_nothing_later(tmp_path, processor, faulty):
    rejects = tmp_path / "rejects.jsonl"
    for _ in range(2):
        rows = read_conversations(faulty, on_error="skip", rejects=rejects)
        prepare_dataset(rows, processor, on_error="skip", rejects=rejects)
    assert len(read_jsonl(rejects)) == 3
    with pytest.raises(DataError, match="row 3"):
        read_conversations(faulty)
    for num_proc in (None, 2):
        with pytest.raises(DataError, match="row 2") as caught:
            prepare_dataset(rows if num_proc is None else rows.select([0, 1]), processor, num_proc)
        assert caught.value.cause == "missing image"
    shutil.copy(tmp_path / "a.png", tmp_path / "late.png")
    assert len(prepare_dataset(rows, processor, on_error="skip")) == 4


def test_nothing_usable_stops_with_the_reasons_even_when_skipping(processor):
    with pytest.raises(DataError, match=r"(?s)none of its 3 rows.*2 × missing image.*1 × unknown row format"):
        prepare_dataset([image_row(), image_row(), {"foo": 1}], processor, on_error="skip")


def test_a_prepared_folder_moves_with_its_media_and_refuses_other_settings(
    tmp_path, cli, plm_folder, processor, faulty
):
    printed = cli("prepare", faulty, "--model", plm_folder, "--output-dir", tmp_path / "prepared", "--on-error", "skip")
    assert "6 rows read" in printed
    expected = PLMCollator(processor)(list(prepare_dataset(tmp_path / "prepared", processor)))
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved")) / "prepared"
    torch.testing.assert_close(PLMCollator(processor)(list(prepare_dataset(moved, processor))), expected)
    assert "3 skipped" in cli("train", "--model", plm_folder, "--data", moved, "--output-dir", moved.parent / "run")
    with pytest.raises(UsageError, match="max_tiles was 4 and is now 6"):
        prepare_dataset(moved, replace(processor, max_tiles=6))
    assert "already exists" in cli("prepare", faulty, "--model", plm_folder, "--output-dir", moved, status=1)
    record = json.loads((moved / "plm_dataset.json").read_text())
    (moved / "plm_dataset.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(UsageError, match="newer hf_plm"):
        prepare_dataset(moved, processor)


@pytest.fixture
def mapped(tmp_path, processor):
    """A project that has moved, with its rows and their examples saved in it; and the batch that they gave before."""
    old = tmp_path / "old"
    for animal, colour in (("cats", "red"), ("dogs", "blue")):
        (old / "images" / animal).mkdir(parents=True)
        Image.new("RGB", (40, 40), colour).save(old / "images" / animal / "1.png")
    rows = read_conversations([image_row("cats/1.png"), image_row("dogs/1.png")], old / "images")
    examples = rows.map(processor.encode_batch, batched=True)
    rows.save_to_disk(old / "rows")
    examples.save_to_disk(old / "examples")
    batch = PLMCollator(processor)(list(examples))
    return old.rename(tmp_path / "new"), batch


@pytest.mark.parametrize("saved", ["rows", "examples"])
def test_a_saved_dataset_moves_with_its_media_or_finds_it_under_media_root(mapped, processor, tmp_path, saved):
    project, expected = mapped
    collator = PLMCollator(processor)
    torch.testing.assert_close(collator(list(prepare_dataset(project / saved, processor))), expected)
    root = (project / "images").rename(tmp_path / "pictures")
    with pytest.raises(DataError, match=r"media[_-]root"):
        prepare_dataset(project / saved, processor)
    for data in (project / saved, datasets.load_from_disk(project / saved)):
        torch.testing.assert_close(collator(list(prepare_dataset(data, processor, media_root=root))), expected)


def test_a_moved_dataset_from_map_collates_and_trains(mapped, processor, config):
    project, expected = mapped
    examples = datasets.load_from_disk(project / "examples")
    torch.testing.assert_close(PLMCollator(processor, media_root=project / "images")(list(examples)), expected)
    original = config(
        "original", data=[image_row("cats/1.png"), image_row("dogs/1.png")], media_root=project / "images"
    )
    assert train(config(data=project / "examples")).metrics["loss"] == pytest.approx(train(original).metrics["loss"])


def test_a_held_out_share_keeps_each_image_on_one_side(examples):
    groups = linked_groups([visual.media.path for visual in Example.from_row(row).visuals] for row in examples)
    # Row 4 links the cat to the coffee.
    assert groups[0] == groups[5] == groups[8] != groups[2] == groups[3] == groups[6] == groups[10]
    assert len(set(groups)) == 7
    for seed in range(10):
        held_out = held_out_rows(groups, 0.3, seed)
        assert 2 <= held_out.sum() <= 5
        assert not set(groups[held_out]) & set(groups[~held_out])


def test_the_processor_round_trips_and_works_in_spawned_workers(tmp_path, processor, examples):
    changed = replace(
        processor,
        tiling="fit",
        overflow="shrink",
        max_frames=3,
        conversation_format="warmup",
        image_std=(0.1, 0.2, 0.3),
    )
    changed.save_pretrained(tmp_path)
    assert PLMProcessor.from_pretrained(tmp_path).settings == changed.settings
    collator = PLMCollator(processor)
    (batch,) = DataLoader(examples, batch_size=12, collate_fn=collator, num_workers=1, multiprocessing_context="spawn")
    torch.testing.assert_close(batch, collator(list(examples)))


def test_mismatched_use_is_refused(processor, examples):
    with pytest.raises(UsageError, match="another vocabulary, tile_size or pooling_ratio"):
        PLMCollator(replace(processor, pooling_ratio=1))([examples[0]])
    with pytest.raises(UsageError, match="multiple of the patch size"):
        replace(processor, tile_size=50)


def test_prepared_data_outlives_a_setting_that_changes_no_id(cli, plm_folder, data_file, tmp_path):
    cli("prepare", data_file, "--model", plm_folder, "--output-dir", tmp_path / "prepared")
    processor = PLMProcessor.from_pretrained(plm_folder)
    processor.tokenizer.eos_token = processor.tokenizer.pad_token = "<|eot_id|>"
    assert len(prepare_dataset(tmp_path / "prepared", processor)) == 12
    processor.tokenizer.bos_token = "<|reserved_special_token_5|>"
    with pytest.raises(UsageError, match="first_token was"):
        prepare_dataset(tmp_path / "prepared", processor)


def test_data_without_splits_is_never_taken_for_another_split(cli, plm_folder, processor, data_file, config, tmp_path):
    cli("prepare", data_file, "--model", plm_folder, "--output-dir", tmp_path / "prepared")
    rows = read_conversations(data_file)
    for data in (tmp_path / "prepared", rows, prepare_dataset(rows, processor), [{"question": "q", "answer": "a"}]):
        with pytest.raises(DataError, match="no splits, so none named 'test'"):
            train(config(data=data, eval_split="test"))


def test_accepted_answers_go_with_their_question_when_it_is_cut(processor):
    row = {"history": [["First?", "One."]], "question": "Second?" * 50, "answers": ["Two.", "2"]}
    assert prepare_dataset([row], processor)["answers"] == ['["Two.", "2"]']
    assert prepare_dataset([row], replace(processor, max_length=400, overflow="cut"))["answers"] == [""]


def test_a_path_may_start_at_the_home_folder(cli, plm_folder, data_file, media, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(plm_folder, tmp_path / "runs/model")
    shutil.copytree(media, tmp_path / "media")
    assert len(prepare_dataset("~/media/data.jsonl", PLMProcessor.from_pretrained("~/runs/model"))) == 12
    flags = ["--model", "~/runs/model", "--data", "~/media/data.jsonl", "--output-dir", "~/runs", "--overwrite"]
    assert "inside output_dir" in cli("train", *flags, status=1)


def test_the_cache_holds_embedded_images_once(cli, tmp_path, processor, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    noise = [b"P6 200 200 255\n" + np.random.default_rng(seed).bytes(120_000) for seed in range(8)]
    rows = [{"images": [image], "conversations": turns("q", "a")} for image in noise]
    rows[2] = {"images": [], "conversations": turns("q", "a")}
    rows[4]["conversations"] = turns("q", "a" * 700)
    rows[6] = {"images": [noise[6], noise[2]], "conversations": turns("<image>", "a", "<image>", "a" * 700)}
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    for number, path in enumerate(
        ["rows.parquet", "./rows.parquet", tmp_path / "rows.parquet", tmp_path / "*.parquet"]
    ):
        own = replace(processor, max_length=2000 - 460 * number, max_tiles=1 + number, overflow="cut")
        examples = prepare_dataset(path, own, num_proc=1 + number % 2, on_error="skip")
        by_hand = map(own.encoder().try_encode, conversations_in(read_conversations(path)[:]))
        expected = [example.to_row()["pixel_values"] for example in by_hand if isinstance(example, Example)]
        examples.save_to_disk(f"saved-{number}")
        pickled = pickle.dumps(examples)
        assert len(pickled) < 20_000
        for copy in (examples, pickle.loads(pickled), datasets.load_from_disk(f"saved-{number}")):
            assert [row["pixel_values"] for row in copy] == expected
    assert len(expected) == 7
    size = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert 1 < size / sum(map(len, noise)) < 1.4  # Row 7 loses an image when it is cut, and so holds its own bytes.

    assert "MiB  rows.parquet" in cli("cache")
    assert "Deleted 1." in cli("cache", "--clear")
    assert "holds 0.0 MiB" in cli("cache")
    assert datasets.load_from_disk("saved-3")["pixel_values"] == expected
