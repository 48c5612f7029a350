"""Every row format gives the conversation of its clean equivalent, and every bad row a clear error."""

import base64
import json
import unicodedata

import pytest
from helpers import photo, turns, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hf_plm import DataError, PLMCollator, UsageError, prepare_dataset, read_conversations
from hf_plm.core.conversation import Conversation
from hf_plm.processor.example import Example
from hf_plm.rows.columns import COLUMNS
from hf_plm.rows.fields import parse_json
from hf_plm.rows.parser import RowParser
from hf_plm.sources.options import ReadOptions

CLEAN = {"image": "coffee.jpg", "conversations": turns("<image>\nWhat?", "A mug.")}
ANSWER = {"role": "assistant", "content": "A mug."}
WHAT = {"type": "text", "text": "What?"}


@pytest.fixture
def seen(processor, media):
    """What the model gets for a row: ids, labels and a checksum of the pixels."""

    def batch_of(row, **options):
        (example,) = prepare_dataset(read_conversations([row], media, **options), processor)
        batch = PLMCollator(processor)([example])
        return (
            batch["input_ids"].tolist(),
            batch["labels"].tolist(),
            "pixel_values" in batch and batch["pixel_values"].double().cumsum(1).sum().item(),
        )

    return batch_of


def asking(*parts):
    return [{"role": "user", "content": list(parts)}, ANSWER]


@pytest.mark.parametrize(
    "row",
    [
        {
            "id": 7,
            "image": ["coffee.jpg"],
            "conversations": [{"from": "Human", "value": "What?\n<image>"}, {"from": "GPT", "value": "A mug."}],
            "bbox": "x",
        },
        {
            "images": ["coffee.jpg"],
            "messages": [{"role": "user", "content": "<image>What?"}, {**ANSWER, "weight": 1}],
            "videos": [],
        },
        {"messages": asking({"type": "image_url", "value": "coffee.jpg"}, {"type": "text", "value": "What?"})},
        {"images": ["coffee.jpg"], "messages": asking({"type": "image", "text": None}, WHAT)},
        {"image": "coffee.jpg", "messages": asking(WHAT, {"type": "image"})},
        *({"messages": asking({"type": "image", key: "coffee.jpg"}, WHAT)} for key in ("path", "url", "image")),
        {"messages": asking({"type": "image_url", "image_url": {"url": "coffee.jpg"}}, WHAT)},
        {"image": "coffee.jpg", "prompt": "What?", "completion": "A mug."},
        {"images": ["coffee.jpg"], "prompt": asking({"type": "image"}, WHAT)[:1], "completion": [ANSWER]},
        {"images": ["coffee.jpg"], "texts": [{"user": "What?", "assistant": "A mug.", "source": "x"}]},
        {"image": "coffee.jpg", "instruction": "What?", "input": "", "output": "A mug.", "history": [], "system": ""},
        {"image": "coffee.jpg", "question": "What?", "answer": "A mug.", "text": "an extra key"},
        {"file_name": "coffee.jpg", "query": "What?", "response": "A mug."},
        {"Image": "coffee.jpg", " Input ": "What?", "output": "A mug."},
        {"image": {"bytes": None, "path": "coffee.jpg"}, "question": "What?", "answers": ["A mug.", "A cup."]},
        {"image_file_name": "['coffee.jpg']", "question": "What?", "answers": {"text": ["A mug."]}},
        {"messages": [{"role": "user", "content": "What?", "images": ["coffee.jpg"]}, ANSWER]},
        {"image": '["coffee.jpg"]', "conversations": json.dumps(CLEAN["conversations"])},
        {"image": "coffee.jpg", "conversations": {"from": ["human", "gpt"], "value": ["What?", "A mug."]}},
    ],
)
def test_each_shape_equals_the_clean_row(seen, row):
    assert seen(row) == seen(CLEAN)


@pytest.mark.parametrize(
    ("row", "clean"),
    [
        (
            {
                "instruction": "Be brief.",
                "query": "What?",
                "input": "This",
                "response": "a",
                "history": [["Hi", "Hello"]],
            },
            {"conversations": turns("Hi", "Hello", "Be brief.\nWhat?\nThis", "a")},
        ),
        (
            {
                "images": ["chelsea.jpg", "coffee.jpg"],
                "messages": asking({"type": "image", "index": 1}, {"type": "image", "index": 0}),
            },
            {"image": ["coffee.jpg", "chelsea.jpg"], "conversations": turns("", "A mug.")},
        ),
        ({"image": "coffee.jpg", "caption": "A mug."}, {"image": "coffee.jpg", "conversations": turns("", "A mug.")}),
        ({"file_name": "a.mp4", "text": "Stripes"}, {"video": "a.mp4", "conversations": turns("<video>", "Stripes")}),
        (
            {"videos": ["a.mp4"], "messages": asking({"type": "video"}, WHAT)},
            {"video": "a.mp4", "conversations": turns("What?", "A mug.")},
        ),
        (
            {
                "instruction": "Add.",
                "input": "1, 2",
                "output": "3",
                "system": "Be brief.",
                "history": [["Hi", "Hello"]],
            },
            {"conversations": [{"from": "system", "value": "Be brief."}, *turns("Hi", "Hello", "Add.\n1, 2", "3")]},
        ),
        (
            {
                "images": ["chelsea.jpg"],
                "messages": asking(WHAT, {"type": "image", "path": "coffee.jpg"}, WHAT, {"type": "image"}),
            },
            {"image": ["coffee.jpg", "chelsea.jpg"], "conversations": turns("What?<image>What?<image>", "A mug.")},
        ),
        (
            {
                "image": "coffee.jpg",
                "width": 200,
                "height": 100,
                "bbox": [[20, 10, 40, 30]],
                "conversations": turns("<|bbox0|>?", "In <|bbox0|>"),
            },
            {"image": "coffee.jpg", "conversations": turns("[100,100,300,400]?", "In [100,100,300,400]")},
        ),
        (
            {"image": "coffee.jpg", "bbox": [[40, 25, 122, 5]], "conversations": turns("Where?", "<|bbox0|>")},
            {"image": "coffee.jpg", "conversations": turns("Where?", "[250,500,999,600]")},
        ),
    ],
)
def test_richer_rows_equal_their_clean_rows(seen, row, clean):
    assert seen(row) == seen(clean)


def test_each_kind_of_media_gives_the_same_pixels(seen, media):
    data = (media / "coffee.jpg").read_bytes()
    url = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
    path = media / "coffee.jpg"
    for image in (data, url, {"bytes": data, "path": "elsewhere.jpg"}, Image.open(path), path, path.as_uri()):
        assert seen({**CLEAN, "image": image}) == seen(CLEAN)


@pytest.mark.parametrize("flag", [{"loss": False}, {"weight": 0}, {"loss_weight": 0.0}])
def test_an_answer_can_be_kept_out_of_the_loss(seen, processor, flag):
    question = {"role": "user", "content": "q"}
    messages = [question, {"role": "assistant", "content": "first", **flag}, question, ANSWER]
    for row in (
        {"messages": messages},
        {"prompt": [question, {"role": "assistant", "content": "first"}, question], "completion": [ANSWER]},
    ):
        ids, labels, _ = seen(row)
        assert processor.tokenizer.decode(labels[0], skip_special_tokens=True) == "assistant\n\nA mug."
        assert "first" in processor.tokenizer.decode(ids[0])


def test_a_column_mapping(seen):
    row = {"Pic": "coffee.jpg", "image": "other.jpg", "q": "What?", "label": ["A mug."], "output": "no", "messages": 5}
    assert seen(row, columns={"image": "pic", "question": "q", "answer": "label"}) == seen(CLEAN)
    with pytest.raises(UsageError, match="qestion"):
        seen(row, columns={"qestion": "q"})
    with pytest.raises(DataError, match=r"maps \['picc'\], which no row has"):
        seen(CLEAN, columns={"image": "picc"})
    with pytest.raises(DataError, match="answer is null"):
        seen({"question": "q", "answer": "stale", "fixed": None}, columns={"answer": "fixed"})


def test_images_and_videos_in_one_row_follow_their_tags(processor, media):
    row = {"images": ["coffee.jpg"], "videos": ["a.mp4"], "conversations": turns("<video> and <image>", "a")}
    (example,) = prepare_dataset(read_conversations([row], media), processor)
    assert [(visual.media.kind, visual.tiles) for visual in Example.from_row(example).visuals] == [
        ("video", 4),
        ("image", 1),
    ]


def test_paths_as_people_write_them(tmp_path, processor):
    for folder in ("data/imgs", "images"):
        (tmp_path / folder).mkdir(parents=True)
    decomposed = unicodedata.normalize("NFD", "data/café à.jpg")
    for name in ("data/imgs/a.jpg", "images/a.jpg", decomposed):
        photo("coffee").resize((20, 20)).save(tmp_path / name)
    paths = [
        "imgs\\a.jpg",
        "../images/a.jpg",
        "..\\images\\a.jpg",
        str(tmp_path / "images/a.jpg"),
        "café à.jpg",
        " imgs/a.jpg ",
    ]
    file = write_jsonl(tmp_path / "data" / "rows.jsonl", [{**CLEAN, "image": path} for path in paths])
    assert PLMCollator(processor)(list(prepare_dataset(file, processor)))["pixel_values"].shape[1] == 5 * len(paths)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": turns("q", None)}, "message 2 is null or missing. Give it text"),
        ({"question": "q", "answer": None, "text": "t", "image": "coffee.jpg"}, "answer is null"),
        ({"question": None, "answer": None}, "answer and question hold"),
        ({"conversations": [{"from": "narrator", "value": "q"}]}, "unknown role 'narrator'. Use user"),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"id": 1}]}]},
            "calls a tool, but the model has no tool calls. Write",
        ),
        (
            {"conversations": [{"from": "function_call", "value": "{}"}]},
            "role 'function_call', but the model has no tool calls",
        ),
        ({"messages": asking({"type": "input_audio"})}, "input_audio.*takes no audio. Remove"),
        ({**CLEAN, "audios": ["a.wav"]}, "a.wav.*takes no audio"),
        (
            {**CLEAN, "bbox": [[0, 0, 1, 1]] * 2, "conversations": turns("<|bbox3|>", "a")},
            r"bbox3\|>, but the row has 2 box.*count from 0",
        ),
        (
            {**CLEAN, "bbox": [[0, 0, 1]], "conversations": turns("<|bbox0|>", "a")},
            r"\[0, 0, 1\]. Write it as a list of four",
        ),
        ({**CLEAN, "image": "nowhere.jpg"}, "nowhere.jpg' does not exist.*media_root"),
        ({**CLEAN, "image": "data.jsonl"}, "data.jsonl' cannot be read .it is not an image"),
        ({**CLEAN, "image": 5}, "5' does not exist, with any suffix.*media_root"),
        ({**CLEAN, "image": True}, "the image is True. Write it as a path"),
        ({**CLEAN, "image": ["coffee.jpg", "chelsea.jpg"]}, "2 image.*1 <image> tag"),
        ({"messages": asking({"type": "image"}, WHAT)}, "1 without a source"),
        ({"messages": [*asking(WHAT)[:1], {**ANSWER, "weight": 0.5}]}, "is 0.5. Write it as 0 or 1"),
        ({"video": "a.mp4", "text": "t", "start_time": "0:10"}, "start_time is '0:10'"),
        ({"conversations": turns("q")}, "no answer to learn from"),
        ({"question": "q", "answer": [10, 20]}, r"the list \[10, 20\].*answers: answer.*answer_text: answer"),
        ({"text": "only text"}, "caption but no image"),
        ({"id": 7, "label": "cat"}, r"If id names an image.*images/\{id\}.jpg"),
        ({"foo": 1}, r"keys \['foo'\] fit no known row format.*columns="),
        ([1, 2], r"the row is \[1, 2\]"),
        ({"question": "q", "answer": "a" * 2000}, "past max_length 1024. Raise max_length to 2"),
    ],
)
def test_a_bad_row_names_file_row_value_and_remedy(tmp_path, processor, media, data_file, row, message):
    file = write_jsonl(tmp_path / "rows.jsonl", [CLEAN, row])
    with pytest.raises(DataError, match=f"rows.jsonl, row 2: .*{message}"):
        prepare_dataset(read_conversations(file, media), processor)


WORDS = [
    "user",
    "gpt",
    "assistant",
    "system",
    "text",
    "image",
    "video",
    "image_url",
    "coffee.jpg",
    "a.mp4",
    "<image>",
    "<|bbox0|>",
    "[",
    "data:,",
    "1e999",
    "~x/y",
]
KEYS = sorted(
    {
        *COLUMNS,
        "role",
        "from",
        "content",
        "value",
        "type",
        "path",
        "url",
        "bytes",
        "user",
        "assistant",
        "loss",
        "tools",
        "0",
    }
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(max_size=4)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=12,
)
messages = st.lists(st.fixed_dictionaries({"role": st.sampled_from(WORDS[:4]), "content": values}), max_size=3)
almost_rows = st.builds(
    lambda base, changes: base | changes,
    st.sampled_from(
        [CLEAN, {"video": "a.mp4", "text": "<|bbox0|>", "bbox": [[1, 2, 3, 4]]}, {"instruction": "i", "output": "o"}]
    )
    | st.fixed_dictionaries({"messages": messages}),
    st.dictionaries(st.sampled_from(KEYS), values, max_size=2),
)


@settings(max_examples=1500)
@given(value=values | almost_rows)
def test_any_json_value_gives_an_example_or_a_data_error(processor, media, value):
    for record in (value, parse_json(json.dumps(value))):
        try:
            conversation = RowParser(ReadOptions()).parse(record, "here", str(media)).conversation
        except DataError as error:
            assert error.remedy
            continue
        assert isinstance(conversation, Conversation)
        example = processor.encoder().try_encode(conversation)
        if not isinstance(example, DataError):
            assert PLMCollator(processor)([example])["input_ids"].shape == (1, example.length)


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"question": "Which?", "options": ["x", "y"], "answer_index": 1}, ("B",)),
        ({"question": "Which?", "options": ["x", "y"], "answers": [1, "y"]}, ("B", "y")),
        ({"question": "Where?", "answers": ["<|bbox0|>"]}, ("[100,100,300,400]",)),
        ({"messages": [{"role": "user", "content": "Where?"}], "answer": "<|bbox0|>"}, ("[100,100,300,400]",)),
        ({"prefix": "What?", "suffix": "A mug."}, ("A mug.",)),
    ],
)
def test_a_prompts_accepted_answers_are_written_as_the_model_is_taught_them(processor, row, answers):
    row = row | {"bbox": [20, 10, 40, 30], "width": 200, "height": 100}
    conversation = RowParser(ReadOptions(for_prompts=True)).parse(row, "", "").conversation
    assert processor.encoder().encode_prompt(conversation).answers == answers


def test_a_column_that_a_reward_reads_stays_in_the_prompt():
    row = {"question": "Which?", "candidates": ["x", "y"], "answer": "y", "level": 2}
    parsed = RowParser(ReadOptions().using(["candidates", "level"])).parse(row, "", "")
    assert (parsed.conversation.messages[0].content, parsed.unused_keys) == ("Which?\nA. x\nB. y", ())


@pytest.mark.parametrize(("other", "named"), [(0, 1), (1, 3)])
def test_a_numbered_tag_takes_the_column_of_its_number(seen, other, named):
    row = {f"image_{other}": "coffee.jpg", f"image_{named}": "chelsea.jpg", "question": f"Is <image {named}> a cat?"}
    clean = {"images": ["coffee.jpg", "chelsea.jpg"], "question": "<image>Is <image> a cat?"}
    assert seen(row | {"answer": "Yes"}) == seen(clean | {"answer": "Yes"})


def test_mapping_suffix_leaves_prefix(seen):
    assert seen({"image": "coffee.jpg", "prefix": "What?", "name": "A mug."}, columns={"suffix": "name"}) == seen(CLEAN)
