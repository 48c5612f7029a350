"""A run's folder asks as its rows did: their system text, their question and their tiles, in stock transformers too."""

import json
import re
from contextlib import chdir

import pytest
import torch
from colours import colour_rows
from helpers import column, cut_short, losses, write_jsonl, write_video
from PIL import Image
from transformers import AutoProcessor, TokenizersBackend

from hf_plm import EvaluateConfig, PLMCollator, PLMProcessor, PLMTokenizer, UsageError, evaluate, load_model, train
from hf_plm.finetuning import survey
from hf_plm.testing import tiny_model
from hf_plm.tokenizer.conversation_formats import PLM_SFT

ODD = "\n \"a\" 'b' \\é {{ 7*7 }} {% raw %} {# #} @bos@ 👩🏽‍🚀 ``` <|eot_id|><|image|> <|im_end|>\r\n"
ASKED = [{"role": "user", "content": "Why?"}]


def rows_with(folder, count=3, **changes):
    rows = [row | {"system": "OCR"} | changes for row in colour_rows(folder, "rows", count)]
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def prompt_ids(processor, row):
    return PLMCollator(processor, for_generation=True)([row])["input_ids"][0].tolist()


def default_of(folder):
    """As the saved template writes it."""
    text = TokenizersBackend.from_pretrained(folder).apply_chat_template(ASKED, tokenize=False)
    return re.search(r"system<\|end_header_id\|>\n\n(.*?)<\|eot_id\|>", text, re.DOTALL)[1]


def run_snippet(folder):
    with chdir(folder):
        exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], names := {})
    return names


def held_out_loss(run, **settings):
    return evaluate(EvaluateConfig(model=run, generate=False, predictions=run / "answers.jsonl", **settings))["loss"]


@pytest.mark.parametrize("conversation_format", ["plm_sft", "chatml"])
def test_odd_system_text_is_the_default_of_every_saved_folder(config, tmp_path, conversation_format):
    tokenizer = tiny_model()[1].tokenizer
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    model, processor = tiny_model(tokenizer, conversation_format=conversation_format)
    before = prompt_ids(processor, {"question": "Why?"}), processor.chat_template
    settings = config(model=None, data=rows_with(tmp_path, system=ODD), training_steps=2, save_every=1, lora_rank=2)
    run = train(settings, model=model, processor=processor).output_dir

    assert (prompt_ids(processor, {"question": "Why?"}), processor.chat_template) == before
    expected = prompt_ids(processor, {"question": "Why?", "system": ODD})
    for folder in (run, run / "adapter", run / "checkpoint-1"):
        ours = PLMProcessor.from_pretrained(folder)
        assert prompt_ids(ours, {"question": "Why?"}) == ours.tokenizer.encode_prompt("Why?").text_ids == expected
        for one in (ours.tokenizer, TokenizersBackend.from_pretrained(folder)):
            assert one.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"] == expected
    assert prompt_ids(ours, {"question": "Why?", "system": "x"}) == prompt_ids(
        processor, {"question": "Why?", "system": "x"}
    )
    answered = [*ASKED, {"role": "assistant", "content": "So."}]
    masks = [
        one.apply_chat_template(answered, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        for one in (ours.tokenizer, ours)
    ]
    assert masks[0]["assistant_masks"] == masks[1]["assistant_masks"][0]
    names = run_snippet(run)
    row = {"image": names["image"], "question": "Colour?", "system": ODD}
    assert names["inputs"]["input_ids"][0].tolist() == prompt_ids(processor, row)


def test_the_default_can_be_set_and_cleared_also_under_a_template_of_ones_own(plm_folder, tmp_path):
    own = "{% for message in messages %}{{ message.role }}: {{ message.content }};{% endfor %}"
    PLMProcessor.from_pretrained(plm_folder, chat_template=own, default_system="A {{ b }}\n").save_pretrained(tmp_path)
    for options, start in (({}, "system: A {{ b }}\n;"), ({"default_system": None}, "")):
        tokenizer = PLMTokenizer.from_pretrained(tmp_path, **options)
        assert tokenizer.apply_chat_template(ASKED, tokenize=False) == f"{start}user: Why?;"


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "dpo"},
        {"objective": "grpo", "rewards": ["anls"], "max_new_tokens": 1, "num_generations": 2},
        {"streaming": True, "stream_buffer": 2},
    ],
    ids=["dpo", "grpo", "stream"],
)
def test_every_objective_and_a_stream_keep_their_prompt(config, tmp_path, settings):
    pair = {"answer": None, "chosen": "r", "rejected": "g"} if "dpo" in settings.values() else {}
    data = write_jsonl(tmp_path / "rows.jsonl", rows_with(tmp_path, **pair))
    run = train(config(data=data, training_steps=1, **settings)).output_dir
    card = (run / "README.md").read_text()
    assert default_of(run) == "OCR" and '"OCR"' in card and '"text": "Colour?"' in card


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("last", ["OCR", "Secret", None])
def test_one_row_of_a_mixture_is_enough_to_keep_the_default(config, tmp_path, last, streaming):
    first = write_jsonl(tmp_path / "a.jsonl", rows_with(tmp_path))
    second = write_jsonl(tmp_path / "b.jsonl", [*rows_with(tmp_path), *rows_with(tmp_path, 1, system=last)])
    stream = {"streaming": True, "stream_buffer": 2} if streaming else {}
    run = train(config(data=[f"{first}:1", f"{second}:2"], training_steps=1, **stream)).output_dir
    assert default_of(run) == ("OCR" if last == "OCR" else PLM_SFT.default_system)
    assert last == "OCR" or not re.search("OCR|Secret", (run / "README.md").read_text())


@pytest.mark.parametrize("family", ["plm_folder", "smolvlm_folder"])
@pytest.mark.parametrize(
    ("kind", "prompt"), [("video", None), ("image", None), ("image", "Look.\n<image>\nWhere is {caption}?")]
)
def test_the_card_asks_for_a_caption_as_training_did(config, request, media, tmp_path, family, kind, prompt):
    Image.new("RGB", (640, 480)).save(image := tmp_path / "a.png")
    file, label = (media / "a.mp4", {"intervals": [[0, 1]]}) if kind == "video" else (image, {"bbox": [9, 9, 50, 50]})
    rows = [{kind: str(file), "sentence": one, **label} for one in ("Secret one", "Secret two", "what to find")]
    run = train(
        config(model=request.getfixturevalue(family), data=rows[:2], prompt=prompt, training_steps=1)
    ).output_dir
    processor, card = PLMProcessor.from_pretrained(run), (run / "README.md").read_text()
    ours, stock = prompt_ids(processor, rows[2]), run_snippet(run)["inputs"]["input_ids"][0].tolist()
    if kind == "video":  # The card's has other times, and stock transformers marks PLM's frames with another token.
        ours, stock = (
            re.sub(r"\d:\d\d(:\d\d)?|<\|(image|video)\|>", "_", processor.decode(ids)) for ids in (ours, stock)
        )
    assert stock == ours and "Secret" not in card
    assert ("halfway" if kind == "video" else "thousandths") in card


def test_the_card_keeps_the_models_question_whatever_the_rows_share(config, media, tmp_path):
    moment = {"sentence": "Secret", "intervals": [[0, 1]]}
    first = train(config(data=[{"video": str(media / one), **moment} for one in ("a.mp4", "b.mp4")], training_steps=1))
    pairs = [
        {"image": row["image"], "prompt": "Secret?", "chosen": "a", "rejected": "b"} for row in rows_with(tmp_path)
    ]
    second = train(config("second", model=first.output_dir, data=pairs, objective="dpo", training_steps=1))
    for run in (first.output_dir, second.output_dir):
        video, question = run_snippet(run)["content"]
        assert "when 'what to find' happens" in question["text"] and f"{len(video['video'])} frame" in question["text"]
        assert "Secret" not in (run / "README.md").read_text()


def test_the_card_omits_what_only_the_start_of_a_labelled_stream_shares(config, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_FURTHEST", 2)
    data = write_jsonl(tmp_path / "rows.jsonl", rows_with(tmp_path, question="Secret?", options=["x", "y"], answer="A"))
    run = train(config(data=data, training_steps=1, streaming=True, stream_buffer=2)).output_dir
    assert "Secret" not in (run / "README.md").read_text()


def test_a_stream_that_is_too_long_to_read_is_asked_as_its_start_was(config, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_FURTHEST", 2)
    data = write_jsonl(tmp_path / "rows.jsonl", rows_with(tmp_path))
    run = train(config(data=data, training_steps=1, streaming=True, stream_buffer=2)).output_dir
    assert default_of(run) == "OCR" and "Colour?" not in (run / "README.md").read_text()


def test_held_out_rows_are_scored_as_the_folder_scores_them_also_after_resuming(config, tmp_path):
    systems = (None, "Another", PLM_SFT.default_system, "OCR")
    held_out = [{"question": "Why?", "answer": "So."} | ({"system": one} if one else {}) for one in systems]
    settings = {
        "data": write_jsonl(tmp_path / "rows.jsonl", rows_with(tmp_path)),
        "eval_data": write_jsonl(tmp_path / "held.jsonl", held_out),
        "save_every": 1,
        "sample_answers": 0,
    }
    run = train(config(training_steps=2, **settings)).output_dir
    logged = losses(run)
    assert default_of(run) == "OCR"
    assert held_out_loss(run) == pytest.approx(column(run, "eval_loss")[-1], abs=1e-5)
    cut_short(run, 1)
    train(config(training_steps=2, resume=True, **settings))
    assert losses(run) == logged
    train(config(training_steps=3, resume=True, **settings))
    assert default_of(run) == "OCR"
    assert held_out_loss(run) == pytest.approx(column(run, "eval_loss")[-1], abs=1e-5)


def test_a_share_may_hold_out_the_only_row_without_the_system_text(config, tmp_path):
    rows, data = rows_with(tmp_path, 4), tmp_path / "rows.jsonl"
    settings = {"data": write_jsonl(data, rows), "eval_share": 0.25, "training_steps": 1}
    origin = column(train(config("first", **settings)).output_dir, "answers")[-1][0]["origin"]
    del rows[int(origin.rpartition(" ")[2]) - 1]["system"]
    write_jsonl(data, rows)
    run = train(config(**settings)).output_dir
    assert default_of(run) == "OCR"
    assert held_out_loss(run) == pytest.approx(column(run, "eval_loss")[-1], abs=1e-5)


def test_prepared_folders_serve_a_run_for_as_long_as_their_tokens_are_right(config, cli, plm_folder, tmp_path):
    for name, system in (("own", "OCR"), ("none", None)):
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows_with(tmp_path, 4, system=system))
        cli("prepare", data, "--model", plm_folder, "--output-dir", tmp_path / name)
    run = train(config(data=tmp_path / "own", eval_share=0.25, training_steps=1, sample_answers=0)).output_dir
    assert default_of(run) == "OCR"
    assert held_out_loss(run) == pytest.approx(column(run, "eval_loss")[-1], abs=1e-5)
    assert default_of(train(config("further", model=run, data=tmp_path / "own", training_steps=1)).output_dir) == "OCR"
    with pytest.raises(UsageError, match=r"system_text.* is now 'OCR'"):
        held_out_loss(run, data=tmp_path / "none")
    with pytest.raises(UsageError, match="held-out rows that have none must get it"):
        train(config("refused", data=tmp_path / "own", eval_data=tmp_path / "none", training_steps=1))


@pytest.mark.parametrize("case", ["one row", "one image", "text", "two questions"])
def test_a_card_holds_no_rows_content(config, tmp_path, case):
    first, second, _ = rows_with(tmp_path, question="Is Ann Secret ill?", answer="Secret.")
    rows = {
        "one row": [first | {"system": "Secret"}],
        "one image": [first, first | {"answer": "No."}],
        "text": [{"question": "Secret?", "answer": answer} for answer in "ab"],
        "two questions": [first, second | {"question": "Secret too?"}],
    }
    run = train(config(data=rows[case], training_steps=1)).output_dir
    assert "Secret" not in (run / "README.md").read_text()
    run_snippet(run)


@pytest.mark.parametrize("question", [ODD.replace("<|", "<"), ODD])
def test_the_snippet_asks_an_odd_question_as_training_did(config, processor, tmp_path, question):
    names = run_snippet(train(config(data=rows_with(tmp_path, question=question), training_steps=1)).output_dir)
    row = {"image": names["image"], "question": question, "system": "OCR"}
    assert names["inputs"]["input_ids"][0].tolist() == prompt_ids(processor, row)


def noise(folder, name, size):
    Image.effect_noise(size, 40).convert("RGB").save(path := folder / f"{name}.png")
    return str(path)


def assert_stock_gives(run, processor, images, **options):
    content = [*({"type": "image", "image": Image.open(path)} for path in images), {"type": "text", "text": "Which?"}]
    inputs = AutoProcessor.from_pretrained(run).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    trained = PLMCollator(processor, for_generation=True)([{"images": images, "question": "Which?"}])
    assert inputs["input_ids"].equal(trained["input_ids"])
    torch.testing.assert_close(inputs["pixel_values"].flatten(0, 1), trained["pixel_values"].flatten(0, 1))


@pytest.mark.parametrize(
    ("tiling", "sizes"), [("thumb+tile", [(90, 40), (30, 70)]), ("fit", [(40, 30)]), ("fit", [(60, 50)])]
)
def test_the_stock_processor_cuts_as_training_did_and_ours_keeps_its_settings(
    config, plm_folder, tmp_path, tiling, sizes
):
    images = [[noise(tmp_path, f"{row}-{size}", size) for size in sizes] for row in range(2)]
    rows = [{"images": own, "question": "Which?", "answer": "That."} for own in images]
    run = train(config(data=rows, tiling=tiling, training_steps=1)).output_dir
    processor, reopened = PLMProcessor.from_pretrained(plm_folder, tiling=tiling), PLMProcessor.from_pretrained(run)
    assert_stock_gives(run, processor, images[0])
    assert reopened.settings == processor.settings
    # A reader of version 1 would take max_tiles from the stock file.
    assert json.loads((run / "plm_processor.json").read_text())["format_version"] == 2
    names = run_snippet(run)
    assert "AutoProcessor" in names
    row = {"images": [names["image"]] * len(sizes), "question": "Which?"}
    assert names["inputs"]["input_ids"][0].tolist() == prompt_ids(processor, row)

    reopened.save_pretrained(tmp_path / "copy")
    assert_stock_gives(tmp_path / "copy", processor, images[0])
    reopened.tiling, reopened.max_tiles = "thumb+tile", 3
    reopened.save_pretrained(tmp_path / "changed")
    assert_stock_gives(tmp_path / "changed", reopened, images[0][:1])


@pytest.mark.parametrize(("most", "rest", "heading"), [(1, 2, "Several images"), (2, 1, "One image")])
def test_the_card_gives_the_call_for_the_other_rows(config, processor, tmp_path, most, rest, heading):
    images = [noise(tmp_path, name, (90, 40)) for name in "ab"]
    rows = [{"images": images[:count], "question": "Which?", "answer": "That."} for count in (most, most, rest)]
    run = train(config(data=rows, training_steps=1)).output_dir
    assert_stock_gives(run, processor, images[:most])
    options = re.search(rf"\*\*{heading}.*processor_kwargs=(.*?)`", (run / "README.md").read_text())[1]
    assert_stock_gives(run, processor, images[:rest], **json.loads(options))


@pytest.mark.parametrize("lengths", [(3, 3), (2, 3)])
def test_the_stock_processor_takes_short_videos_whole_after_a_run_on_them(config, processor, tmp_path, lengths):
    videos = [str(write_video(tmp_path / f"{number}.mp4", frames)) for number, frames in enumerate(lengths)]
    run = train(config(data=[{"video": one, "question": "How?", "answer": "So."} for one in videos])).output_dir
    stock = AutoProcessor.from_pretrained(run)
    for frames in lengths:
        inputs = stock(text="<|video|>", videos=[torch.zeros(frames, 3, 48, 64, dtype=torch.uint8)])
        assert inputs["input_ids"][0].count(stock.video_token_id) == frames * processor.tokens_per_tile
    assert run_snippet(run)["inputs"]["pixel_values_videos"].shape[1] == lengths[0]
    assert PLMProcessor.from_pretrained(run).settings == processor.settings


def test_a_stock_save_keeps_the_rotary_settings_of_transformers_4_and_follows_a_change(config, tmp_path):
    model = load_model(train(config(training_steps=1)).output_dir)
    model.save_pretrained(tmp_path / "again")
    text = json.loads((tmp_path / "again/config.json").read_text())["text_config"]
    assert (text["rope_theta"], text["rope_scaling"]["rope_type"], text["rope_scaling"]["factor"]) == (
        1e4,
        "llama3",
        32,
    )
    for changed in (
        {"rope_type": "default", "rope_theta": 5.0},
        {"rope_type": "linear", "rope_theta": 6.0, "factor": 2.0},
    ):
        model.config.text_config.rope_parameters = changed
        model.save_pretrained(tmp_path / "changed")
        assert load_model(tmp_path / "changed").config.text_config.rope_parameters == changed


def test_metas_layout_is_refused_until_the_system_text_is_cleared(config, cli, tmp_path):
    run = train(config(data=rows_with(tmp_path), training_steps=1)).output_dir
    assert "default_system" in cli("convert", run, tmp_path / "meta", "--to", "meta", status=1)
    cli("convert", run, tmp_path / "copy", "--to", "transformers")
    assert default_of(tmp_path / "copy") == "OCR"
    PLMProcessor.from_pretrained(run, default_system=None).save_pretrained(run)
    cli("convert", run, tmp_path / "meta", "--to", "meta")
