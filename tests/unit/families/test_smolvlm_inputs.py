"""SmolVLM's ids and pixels, against the stock processors of the real models."""

from functools import cache

import numpy as np
import pytest
import torch
from helpers import photo, write_video
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from hypothesis import strategies as st
from smolvlm import SMOLVLM, SMOLVLM2, tiny_smolvlm
from tokenizers import Tokenizer
from transformers import AutoProcessor, AutoTokenizer, Idefics3ImageProcessor
from transformers.video_utils import load_video

from hf_plm import DataError, PLMCollator, PLMProcessor, PLMTokenizer, UsageError, prepare_dataset
from hf_plm.families.smolvlm import layout

AS_INPUTS = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
BOTH = pytest.mark.parametrize("name", [SMOLVLM, SMOLVLM2])
ours, stock = cache(PLMProcessor.from_pretrained), cache(AutoProcessor.from_pretrained)
on_tensors = cache(Idefics3ImageProcessor.from_pretrained)  # With an older torchvision, the default is Pillow's.
SIDES = st.integers(1, 3000) | st.sampled_from([511, 512, 513, 1024, 1536, 2047, 2048, 2049])
TEXTS = st.lists(st.sampled_from(["a", "Word", " ", "\n", "\n\n", "1", ":", "?", "'s", "é", "猫"]), max_size=5).map(
    "".join
)


def user(*parts):
    def part(one):
        return (
            one if isinstance(one, dict) else {"type": (kind := "text" if isinstance(one, str) else "image"), kind: one}
        )

    return {"role": "user", "content": list(map(part, parts))}


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def assert_same(inputs, expected, levels=0):
    """Pixels may differ by so many of their 255 levels."""
    assert inputs["input_ids"].tolist() == expected["input_ids"].tolist()
    pixels = [one["pixel_values"].flatten(0, 1) for one in (inputs, expected)]
    torch.testing.assert_close(*pixels, rtol=0, atol=levels / 127.5 + 1e-6)


@BOTH
def test_the_tokenizer_gains_no_token(name):
    tokenizer = PLMTokenizer.from_pretrained(name)
    assert tokenizer.get_vocab() == stock(name).tokenizer.get_vocab()
    assert (tokenizer.conversation_format, tokenizer.stop_tokens) == ("smolvlm", [49279])


@BOTH
def test_spaces_before_a_digit_are_cut_as_the_models_own_file_says(name):
    """For SmolVLM, transformers 5 builds a GPT2Tokenizer, which drops the file's rule for digits."""
    text, own = "Items:\n\n1.  2", Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert ours(name).tokenizer.encode(text) == own.encode(text).ids


@settings(max_examples=20)
@given(SIDES, SIDES, st.sampled_from([1, 2, 4]), st.booleans(), st.sampled_from([SMOLVLM, SMOLVLM2]))
@example(640, 480, 4, True, SMOLVLM)
def test_one_image(width, height, side, splits, name):
    messages = [user(photo("coffee").resize((width, height)), "What is this?")]
    options = {"size": {"longest_edge": 512 * side}, "do_image_splitting": splits}
    expected, inputs = (
        one(name).apply_chat_template(messages, add_generation_prompt=True, processor_kwargs=options, **AS_INPUTS)
        for one in (stock, ours)
    )
    assert_same(inputs, expected)


@settings(max_examples=1500)
@given(SIDES, SIDES, st.integers(2, 6))
def test_the_grid_for_any_size(width, height, side):
    theirs, image = on_tensors(SMOLVLM), torch.empty(1, 3, height, width, device="meta")
    scaled = theirs.resize(image, type(theirs.size)(longest_edge=512 * side), resample=0)
    rows, columns = (length // 512 for length in theirs.resize_for_vision_encoder(scaled, 512, resample=0).shape[2:])
    assert ours(SMOLVLM).image_layout.grid((width, height), side**2) == (columns, rows)


def test_pillow_gives_the_same_pixels_within_rounding_where_torch_has_no_lanczos(monkeypatch):
    messages = [user(photo("coffee"), "What?")]
    expected = ours(SMOLVLM).apply_chat_template(messages, **AS_INPUTS)
    monkeypatch.setattr(layout, "_TORCH_HAS_LANCZOS", False)
    assert_same(ours(SMOLVLM).apply_chat_template(messages, **AS_INPUTS), expected, levels=4)


@settings(max_examples=60)
@given(st.lists(TEXTS | st.sampled_from([(20, 9), (9, 30)]), min_size=1, max_size=4), TEXTS, st.none() | TEXTS)
def test_conversations_with_images_anywhere(smolvlm_folder, parts, answer, system):
    """With the real vocabulary, and tiny tiles."""
    images = [one if isinstance(one, str) else photo("chelsea").resize(one) for one in parts]
    messages = [user(*images), said("assistant", f"{answer}."), user("And?")]
    messages[:0] = [said("system", f"Be{system}")] if system is not None else []
    if not any(map(bool, images)) or images[0] == "":  # The stock template puts a space before an empty text.
        return
    small = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    own = PLMProcessor(ours(SMOLVLM2).tokenizer, 32, 1, 4, 4, model_type="smolvlm")
    expected = stock(SMOLVLM2).apply_chat_template(
        messages, add_generation_prompt=True, processor_kwargs=small, **AS_INPUTS
    )
    inputs = own.apply_chat_template(messages, add_generation_prompt=True, **AS_INPUTS)
    assert inputs["input_ids"].tolist() == expected["input_ids"].tolist()
    text = own.apply_chat_template(messages, add_generation_prompt=True)
    assert text == stock(SMOLVLM2).apply_chat_template(messages, add_generation_prompt=True)
    if pictures := [one for one in images if not isinstance(one, str)]:
        assert_same(inputs, expected)
        assert_same(own(pictures, text, return_tensors="pt"), expected)


def assert_same_video(inputs, expected):
    """Where torch has no Lanczos filter, transformers scales frames with a bicubic one, which the model never saw."""
    if layout._TORCH_HAS_LANCZOS:
        assert_same(inputs, expected)
    assert inputs["input_ids"].equal(expected["input_ids"])
    assert inputs["pixel_values"].numel() == expected["pixel_values"].numel()


def stock_video(processor, messages, path, **options):
    """transformers decodes a file only with torchcodec, so it gets all the frames, and chooses among them."""
    frames, metadata = load_video(str(path), backend="pyav")
    messages = [
        message | {"content": [one | {"video": frames} if "video" in one else one for one in message["content"]]}
        for message in messages
    ]
    kwargs = options.pop("processor_kwargs", {}) | {"video_metadata": [metadata]}
    return processor.apply_chat_template(messages, processor_kwargs=kwargs, **options, **AS_INPUTS)


@pytest.mark.parametrize(
    ("frames", "rate", "limit", "before", "after"),
    [(1, 10, 4, "", "What?"), (35, 10, 64, "See", "\n1"), (95, 29.97, 2, "So:\n", ""), (150, 2, 5, "", " When?")],
)
def test_video(tmp_path, frames, rate, limit, before, after):
    path = write_video(tmp_path / "a.mp4", frames, rate)
    messages = [user(*filter(None, [before, {"type": "video", "video": str(path)}, after]))]
    options = {"add_generation_prompt": True, "processor_kwargs": {"num_frames": limit}}
    inputs = ours(SMOLVLM2).apply_chat_template(messages, **options, **AS_INPUTS)
    assert_same_video(inputs, stock_video(stock(SMOLVLM2), messages, path, **options))
    text = ours(SMOLVLM2).apply_chat_template(messages, add_generation_prompt=True)
    assert_same(ours(SMOLVLM2)(text=text, videos=path, num_frames=limit, return_tensors="pt"), inputs)


def test_a_clip_is_timed_as_a_file_of_its_own(smolvlm_folder, tmp_path):
    processor, row = PLMProcessor.from_pretrained(smolvlm_folder), {"question": "What?", "answer": "Stripes."}
    clip = {"video": str(write_video(tmp_path / "long.mp4", 90)), "start_time": 4, "end_time": 6.9}
    rows = [row | clip, row | {"video": str(write_video(tmp_path / "short.mp4", 30))}]
    first, second = PLMCollator(processor)(list(prepare_dataset(rows, processor)))["input_ids"]
    assert torch.equal(first, second)
    assert "three frames from a 0:00:03 [H:MM:SS] video" in processor.decode(first)


def test_the_loss_is_on_answers_and_their_ends_and_typed_tokens_stay_text(media):
    turns = [
        ("user", "<image>\nWho?"),
        ("assistant", "12 <global-img>"),
        ("user", "<end_of_utterance>?"),
        ("assistant", "No"),
    ]
    row = {"image": str(media / "coffee.jpg"), "messages": [{"role": role, "content": text} for role, text in turns]}
    processor = PLMProcessor.from_pretrained(SMOLVLM, tiling="vanilla")
    batch = PLMCollator(processor)([row])
    ids, labels = batch["input_ids"][0], batch["labels"][0]
    assert processor.decode(labels[labels >= 0]) == " 12 <global-img><end_of_utterance> No<end_of_utterance>"
    assert processor.decode(ids).startswith("<|im_start|>User:<fake_token_around_image><global-img><image>")
    assert [(ids == one).sum() for one in (49190, 49279)] == [64, 4]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("changes", [{}, {"max_tiles": 11, "max_frames": 2}, {"tiling": "vanilla"}])
def test_saved_settings_are_the_stock_processors_own(tmp_path, media, version, changes):
    source = tiny_smolvlm(tmp_path / "source", version)
    processor = PLMProcessor.from_pretrained(source, default_system="Read.", **changes)
    processor.save_pretrained(tmp_path / "saved")
    again, theirs = PLMProcessor.from_pretrained(tmp_path / "saved"), AutoProcessor.from_pretrained(tmp_path / "saved")
    assert (again.settings, again.encoding_settings) == (processor.settings, processor.encoding_settings)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "saved")) == len(AutoTokenizer.from_pretrained(source))
    messages = [user("Is", photo("coffee"), "like", photo("chelsea").rotate(90, expand=True))]
    expected = processor.apply_chat_template(messages, **AS_INPUTS)
    assert processor.decode(expected["input_ids"][0]).startswith(
        "<|im_start|>System: Read.<end_of_utterance>\nUser: Is"
    )
    assert_same(theirs.apply_chat_template(messages, **AS_INPUTS), expected)
    if version == 2:
        messages = [user({"type": "video", "video": str(media / "a.mp4")}, "What?")]
        inputs = stock_video(theirs, messages, media / "a.mp4", chat_template=theirs.chat_template)
        assert_same_video(inputs, processor.apply_chat_template(messages, **AS_INPUTS))


def test_fit_and_shrink_give_what_a_shorter_edge_would(media):
    image, options = photo("coffee").resize((700, 300)), {"size": {"longest_edge": 1024}}
    expected = stock(SMOLVLM).apply_chat_template([user(image, "?")], processor_kwargs=options, **AS_INPUTS)
    for changes in ({"tiling": "fit"}, {"overflow": "shrink", "max_length": 300}):
        processor = PLMProcessor.from_pretrained(SMOLVLM, **changes)
        assert_same(processor.apply_chat_template([user(image, "?")], **AS_INPUTS), expected)


def test_what_smolvlm_cannot_do_is_refused(media):
    with pytest.raises(DataError, match=r"row 1.*SmolVLM takes only images.*SmolVLM2"):
        prepare_dataset([{"video": str(media / "a.mp4"), "question": "What?", "answer": "No."}], ours(SMOLVLM))
    with pytest.raises(UsageError, match="conversation_format"):
        PLMProcessor.from_pretrained(SMOLVLM, conversation_format="plm_sft")
    with pytest.raises(UsageError, match="multiple of 512"):
        ours(SMOLVLM)(np.zeros((9, 9, 3), np.uint8), "<image>", size={"longest_edge": 1000})
    with pytest.raises(UsageError, match="Use PLMProcessor"):
        ours(SMOLVLM).tokenizer.encode_prompt("What?", "image", num_tiles=1)
