"""Finding the final answer, and scoring it: against figures worked by hand, and by properties."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_plm.answers.kind import Expected
from hf_plm.answers.kinds import SCORES, SCORES_BESIDE, default_scores, kind_of_answer
from hf_plm.core.conversation import Media
from hf_plm.media.visuals import Visual

IMAGE, VIDEO = [Visual(Media("image"), (9, 9))], [Visual(Media("video"), (9, 9), frames=(0, 1))]


def score_answer(name, reply, answers, question=""):
    return SCORES[name](reply, Expected(answers, question))


LISTED = "Which vitamin is in Plan A. Choose.\nA. a cat\nB. A dog.\nC. 12\nAnswer with the letter."
INLINE = "Which? (A) a cat (B) a dog (C) 12"


@pytest.mark.parametrize(
    "question", [LISTED, INLINE, "Which?\nA.a cat\nB.a dog\nC.12", "Which? (a) a cat (b) a dog (c) 12"]
)
@pytest.mark.parametrize("answer", ["B", "(B)", "a dog", "B. a dog"])
def test_a_choice_is_named_by_its_letter_or_its_text(question, answer):
    right = ["B", "b", "(B)", "B.", "B) a dog", "A dog", "a dog.", "The answer is B.", "Answer: (B)", "**B**"]
    right += ["B\nBecause it barks.", "B, a dog", "B - a dog", "(B)a dog", "B.a dog"]
    wrong = ["A", "a cat", "(A) a cat", "C", "12", "", "Both", "B or C", "Bird"]
    assert [score_answer("choice", one, [answer], question) for one in right + wrong] == [1] * len(right) + [0] * len(
        wrong
    )


@pytest.mark.parametrize(
    ("name", "prediction", "answers", "expected"),
    [
        ("choice", "(b)", ["B"], 1),
        ("choice", "C,A", ["A, C"], 1),
        ("choice", "A", ["A, C"], 0),
        ("exact_match", "Answer: Open since 1950", ["Open since 1950"], 1),
        ("exact_match", "Answer: No. There is none.", ["No"], 1),
        ("exact_match", "So 6 * 7\n#### 42", ["42"], 1),
        ("exact_match", "\\boxed{45\\%}", ["45%"], 1),
        ("exact_match", '{"a":1,"b":2}', ['{"a": 1, "b": 2}'], 1),
        ("iou", "\\boxed{[1,1,2,2]} and \\boxed{[6,6,7,7]}", ["[1,1,2,2] [6,6,7,7]"], 1),
        ("iou", "Answer:\n\n- [1,1,2,2]\n\n- [6,6,7,7]\n\nNot [0,0,9,9].", ["[1,1,2,2] [6,6,7,7]"], 1),
        ("iou", "At [100,100,300,300] or [0,0,9,9]", ["[200, 200, 400, 400]"], 1 / 14),
        ("iou", "[000,000,100,100]", ["[500,500,600,600]", "[000,000,100,200]"], 0.5),
        ("iou", "[300,300,100,100]", ["[100,100,300,300]"], 1),
        ("iou", "[000,500,100,600]", ["[500,000,600,100]"], 0),
        ("iou", "[6,6,7,7] [1,1,2,2]", ["[1,1,2,2] [6,6,7,7]"], 1),
        ("iou", "[1,1,2,2]", ["[1,1,2,2] [3,3,4,4] [6,6,7,7]"], 1 / 3),
        ("iou", "[1,1,2,2] [1,1,2,2]", ["[1,1,2,2] [6,6,7,7]"], 0.5),
        ("iou", "[0,0,100,9] [40,0,100,9]", ["[10,0,100,9] [0,0,80,9]"], (0.8 + 60 / 90) / 2),  # not the closest first
        ("iou", "[-20,0,100,1200]", ["[0,0,100,1000]"], 1),
        ("iou", "[0,0,1000,1000]", ["[0,0,1000,2000]"], 0.5),
        ("iou", "<think>[1,1,2,2]</think>none", ["[1,1,2,2]"], 0),
        ("temporal_iou", "[6, 2]", ["[2, 6]"], 1),
        ("exact_match", "Yes.", ["Yes"], 1),
        ("exact_match", "The answer is St. Louis.", ["st. louis"], 1),
        ("exact_match", '{"a": "the answer is x", "b": 1}', ['{"a": "the answer is x", "b": 2}'], 0),
        ("vqa_accuracy", "Two.", ["2", "two", *["3"] * 8], 0.6),
        ("vqa_accuracy", "the dog", ["a dog", *["cat"] * 9], 0.3),
        ("vqa_accuracy", "dont know", [*["don't know"] * 3, *["cat"] * 7], 0.9),
        ("vqa_accuracy", "t-shirt", [*["t shirt"] * 4, *["cat"] * 6], 1),
        ("vqa_accuracy", "", ["cat"] * 10, 0),
        ("iou", "no box", ["[1,2,3,4]"], 0),
        ("iou", "[1,2,3,4]", ["a cat"], None),
        ("temporal_iou", "From [2, 6].", ["[4, 12]"], 0.2),
        ("temporal_iou", "[1.5,2]", ["[1,2]"], 0.5),
        ("temporal_iou", "[3,3]", ["[1,5]"], 0),
        ("temporal_iou", "[1,2,3,4]", ["[1,2]"], 0),
    ],
)
def test_scores_by_hand(name, prediction, answers, expected):
    assert score_answer(name, prediction, answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    "document",
    [
        "Name: {}\nSecurity answer: blue\nAddress: 12 High Street",
        "Name: {}\nAnswer: blue\nAddress: 12 High Street",
        "Q1. Who?\nAnswer: {}\nQ2. 3+3?\nAnswer: 6",
        "{} said, I mean it. Stop the car.",
        "{} holds a sign that reads the answer is blowing in the wind",
        '[{{"q": "{}", "note": "the answer is 5"}}, {{"q": "y"}}]',
    ],
)
def test_a_reference_that_only_quotes_an_answer_is_compared_whole(document):
    right, wrong = document.format("Ann"), document.format("Bob")
    assert [score_answer("exact_match", one, [right]) for one in (right, wrong)] == [1, 0]


def test_panels_in_a_question_are_not_its_options():
    question = "In panel (a) it slides; in panel (b) it rolls. Which is faster?\nA. left\nB. right\nC. same"
    replies = ("(C)", "C. same", "same", "(a) is bigger")
    assert [score_answer("choice", one, ["C"], question) for one in replies] == [1, 1, 1, 0]


@pytest.mark.parametrize("answers", [["2014", "2015", "7"], ["normal", "abnormal"] * 5, ["(100,100),(300,400)"]])
def test_a_near_miss_earns_nothing_in_years_classes_or_points(answers):
    assert list(default_scores([Expected([one]) for one in answers])) == ["exact_match"]


def test_a_box_counts_from_one_half_and_an_interval_strictly_above_each_threshold():
    at_50, recall = SCORES_BESIDE["iou"]["iou_at_50"], SCORES_BESIDE["temporal_iou"]["temporal_recall"]
    assert [at_50(f"[0,0,{end},1]", Expected(["[0,0,100,1]"])) for end in (49, 50)] == [0, 1]
    assert [recall(f"[0, {end}]", Expected(["[0, 100]"])) for end in (30, 50, 51, 100)] == [0, 0.25, 0.5, 1]


WAYS = [
    "{right}",
    "**{right}**",
    "```\n{right}\n```",
    "It could be {wrong}, as I see it.\n\nAnswer: {right}",
    "So the answer is {right}.",
    "The answer is **{right}** because of the spout.",
    "**Final Answer:** {right}",
    "**Answer: {right}**",
    "### Final Answer\n\n{right}",
    "The correct answer is:\n{right}",
    "<think>The answer is {wrong}</think>{right}",
    "Answer: {wrong}</think>\n{right}",
    "<think>not {wrong}</think><answer>{right}</answer> I hope the answer is helpful.",
    "<think>{wrong} <answer>{right}",
    "Thus $\\boxed{{\\text{{{right}}}}}$",
    "Answer: \\boxed{{{right}}}",
    "{wrong}\nNo wait. Answer: {right}",
    "Answer: {wrong}\nActually, the answer is {right}",
    "{wrong}. No wait, it's {right}",
    "\\boxed{{{wrong}}} That was a slip. Answer: {right}",
    "Answer: {right}\nThe answer is based on the spout.",
    "Answer: {wrong}. Let me re-check: it has a spout. So the answer is {right}.",
    "Answer: {wrong}\nWait, I made a mistake. It should be {right}.",
    "Answer: {wrong}. Actually, it's {right}",
    "Answer: {right}\n\nWhy this answer: the spout.",
    "The answer is clearly {right} due to the spout.",
    'Answer: "{right}"',
    "<CONCLUSION>{right}</CONCLUSION>",
]
ANSWERS = {
    "choice": ("B", "A"),
    "exact_match": ("kettle", "spoon"),
    "relaxed_accuracy": ("12.5", "40"),
    "iou": ("[200,200,600,600]", "[000,000,090,090]"),
    "temporal_iou": ("[3, 17]", "[20, 25]"),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_final_answer_is_found_in_replies_and_in_references(name):
    right, wrong = ANSWERS[name]
    for way in WAYS:
        good, bad = way.format(right=right, wrong=wrong), way.format(right=wrong, wrong=right)
        scores = [score_answer(name, *pair, LISTED) for pair in ((good, [right]), (right, [good]), (bad, [right]))]
        assert scores == [1, 1, 0], way


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("It barks and wags.\nB", "B"),
        ("A. a cat\nB. a dog\nC. 12\nB", "B"),
        ("The image shows a dog on a lawn.", "B"),
        ("I would go with (C) here.", "C"),
        ("Option A is wrong. So it must be C.", "C"),
        ("Answer: B since it barks", "B"),
        ("The answer is (B) a dog, not a cat.", "B"),
        ("A. a cat\nB. a dog\nC. 12", None),
        ("A bird is shown.", None),
        ("It is not a dog.", None),
        ("a cat or a dog", None),
        ("Answer: A and B", None),
        ("A, B, C", None),
        ("A B C", None),
        ("(A) (B) (C)", None),
        ("(A) looks likely.\nAnswer: I cannot tell", None),
        ("<think>Answer: B", None),
        ("There are 120.", None),
        ('{"reason": "no cat", "answer": "B"}', "B"),
        ("The answer is B, not A.", "B"),
        ("Therefore, B.", "B"),
        ("答案：B。", "B"),
        ("B. a dog\nIf it had whiskers, the answer would be A.", "B"),
        ("Let me examine option A.", None),
        ("Let's go through them.\nA. a cat: cats have whiskers and", None),
        ("A. a cat B. a dog C. 12", None),
        ("I can rule out a dog.", None),
        ("(B) can be eliminated.", None),
        ("B. a dog is incorrect.", None),
        ("B (or C)", None),
        ("B. a cat", None),
    ],
)
def test_a_choice_is_read_from_prose_but_never_guessed(reply, chosen):
    row = Expected(["B"], LISTED)
    assert kind_of_answer(row).read(reply, row) == chosen


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (Expected(["A mug"]), ["exact_match", "anls", "relaxed_accuracy"]),
        (Expected(["12.5"]), ["exact_match", "relaxed_accuracy"]),
        (Expected(["2014"]), ["exact_match"]),
        (Expected(['{"total": 3}']), ["field_f1", "json_match", "json_valid"]),
        (Expected(["[2019, 2020]"], visuals=IMAGE), ["exact_match"]),
        (Expected(["[9, 5, 3, 1]"], visuals=IMAGE), ["exact_match"]),
        (Expected(["mug"] * 9 + ["cup"]), ["vqa_accuracy"]),
        (Expected(["B"]), ["choice"]),
        (Expected(["a dog"], LISTED), ["choice"]),
        (Expected(["cup [100,100,200,200]"], visuals=IMAGE), ["iou"]),
        (Expected(["[0, 1]"], visuals=VIDEO), ["temporal_iou"]),
    ],
)
def test_the_default_scores_follow_from_the_answers(row, names):
    assert list(default_scores([row])) == names


PIECES = [
    "Answer:",
    "the answer is",
    "<think>",
    "</think>",
    "<answer>",
    "</answer>",
    "\\boxed{",
    "}",
    "{",
    "**",
    "`",
    "$",
]
PIECES += [
    "\n",
    "\n\n",
    " ",
    ".",
    "A",
    "(B)",
    "C.",
    "a dog",
    "12",
    "0",
    "5%",
    "No wait,",
    "[1,2,3,4]",
    "[9,9,-1,2000]",
    "[3, 3]",
]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join),
    st.sampled_from(["", LISTED]),
    st.sampled_from([(), IMAGE, VIDEO]),
    st.sampled_from([1, 10]),
)
def test_a_reference_scores_1_against_itself(answer, question, visuals, annotators):
    row = Expected([answer] * annotators, question, visuals)
    assert {score(answer, row) for score in SCORES.values()} <= {1, None}
    if kind_of_answer(row).read(answer, row) is not None:
        assert {SCORES[name](answer, row) for name in default_scores([row])} == {1}
