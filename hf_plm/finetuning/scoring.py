"""Scores in a run: its held-out answers, and the check that each reward has something to judge."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow.compute as pc
from accelerate import PartialState
from datasets import Dataset
from transformers import TrainerState

from hf_plm.answers.kinds import POOLED_SCORES, pooled_scores
from hf_plm.batching.feature_cache import FeatureCache
from hf_plm.batching.loader import StepLoader
from hf_plm.config.train import TrainConfig
from hf_plm.core.conversation import Conversation, Media
from hf_plm.data.labels import Labels
from hf_plm.data.stream import InfiniteSources
from hf_plm.errors import UsageError, quoted
from hf_plm.evaluation.evaluator import Evaluator, ScoredAnswer
from hf_plm.evaluation.functions import FunctionLog
from hf_plm.evaluation.scorers import (
    Scorer,
    mean_logged,
    mean_scores,
    require_columns,
    room_for_answers,
    score_answers,
    total_reward,
)
from hf_plm.generation.engine import Answer, Engine
from hf_plm.generation.sampling import Sampling
from hf_plm.media.moments import TIME_TAG
from hf_plm.media.regions import BOX_TAG
from hf_plm.objectives.base import InferenceMode, Report, RunContext, SampleAnswer
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.ranks import ParallelLayout
from hf_plm.rows.fields import mapping_hint
from hf_plm.rows.row_columns import RowColumns
from hf_plm.rows.row_formats import LIKELY_ANSWERS
from hf_plm.sources.arrow import column
from hf_plm.tokenizer.layout import TOO_LONG
from hf_plm.training.context import TaskContext

_SAMPLE_ANSWER_TOKENS = 32  # when nothing is scored
_ROWS_SEARCHED = 1000  # for samples of different images
_STREAMED_ROWS = 50_000  # of each source; a search ends at the first row that has what it looks for


class HeldOutAnswers:
    """A few greedy answers to show or, with `metrics` or `rewards`, the scores of all."""

    def __init__(
        self,
        config: TrainConfig,
        layout: ParallelLayout,
        run: RunContext,
        rows: Dataset,
        metrics: list[Scorer],
        taken: Collection[str],
        classes: Sequence[str],
        feature_cache: FeatureCache | None,
    ) -> None:
        """`taken` are the names of the objective's own metrics, and `classes` are those of the training rows."""
        self._pooled = {one.name for one in (*metrics, *run.rewards) if not one.is_own} & POOLED_SCORES
        labels = Labels.of(rows)
        self._run, self._rows, self._taken = run, rows, taken
        self._metrics = [one.among(labels.kinds) for one in metrics]
        self._weights, self._is_scored = config.reward_weights, bool(metrics or run.rewards)
        self._shown = _of_different_images(rows, config.sample_answers)
        max_new_tokens = _SAMPLE_ANSWER_TOKENS
        if self._is_scored:
            max_new_tokens = config.max_new_tokens or room_for_answers(rows, run.packer.processor)
        self._engine = Engine(
            run.model,
            run.packer.processor,
            Sampling.from_options(run.model, max_new_tokens, config.generation_batch_size, {}),
            max_tokens=config.max_tokens,
            max_tiles=config.max_batch_tiles,
            cache_bytes=run.cache_bytes,
            compile=run.compiles_decoding and self._is_scored,
            layout=replace(layout, accumulation=1, num_workers=layout.num_workers if self._is_scored else 0),
            feature_cache=feature_cache,
            likelihood=config.likelihood and not run.rewards,  # A reward must see what the model would write.
            known_classes=labels.classes_beside(classes),
        )

    def __call__(self, evaluator: Evaluator, inference: InferenceMode, steps_done: int) -> Report:
        rewards, score = self._run.rewards, partial(self._score, self._run.trainer_state(steps_done))
        batches = self._engine.answer(self._rows, None if self._is_scored else self._shown)
        evaluation = inference.run(lambda: evaluator.answers(batches, score))
        if self._is_scored:
            evaluation.require_sound()
        scores = [answer.scores for answer in evaluation.answers.values()]
        replies = [answer.reply for answer in evaluation.answers.values() if answer.reply]
        figures = {name: mean for name, mean in mean_scores(scores).items() if name not in self._pooled}
        figures |= pooled_scores(self._pooled, replies)
        unjudged = ["reward"] if rewards and "reward" not in figures else []
        if unjudged and not any(scorer.is_own for scorer in rewards):
            raise UsageError(
                f"The rewards ({', '.join(scorer.name for scorer in rewards)}) apply to no held-out row, such as "
                f"{Example.from_row(self._rows[0]).origin}. Give those rows answers of the training rows' kind."
            )
        figures |= mean_logged(evaluation.logged, [*(scores[0] if scores else ()), *self._taken])
        samples = [SampleAnswer(**one.record) for row, one in evaluation.answers.items() if row in self._shown]
        return Report(figures, samples, unjudged)

    def _score(self, state: TrainerState, answers: list[Answer], log: FunctionLog) -> list[ScoredAnswer]:
        rewards, scores = self._run.rewards, score_answers(self._metrics, answers, state, log)
        if rewards:
            for row, parts, answer in zip(scores, score_answers(rewards, answers, state, log), answers, strict=True):
                row |= {"reward": total_reward(rewards, self._weights, parts, answer), **parts}
        return [
            ScoredAnswer(SampleAnswer.of(one).as_record(), own, one.reply if self._pooled else None)
            for one, own in zip(answers, scores, strict=True)
        ]


def _of_different_images(rows: Dataset, count: int) -> list[int]:
    """The first rows that show something new; if those are too few, the first of the others too."""
    reasons = column(rows, "shortened")[:_ROWS_SEARCHED].to_pylist()
    searched = [index for index, reason in enumerate(reasons) if reason != TOO_LONG]
    seen: set[Media] = set()
    chosen: list[int] = []
    for index in searched:
        if len(chosen) == count:
            break
        media = {visual.media for visual in Example.from_row(rows[index]).visuals}
        if seen.isdisjoint(media):
            chosen.append(index)
            seen |= media
    return sorted([*chosen, *(index for index in searched if index not in chosen)][:count])


def trainer_state(context: TaskContext, loader: StepLoader[Any], steps_done: int) -> TrainerState:
    """The run's progress, in the form that TRL gives to reward functions."""
    config = context.config
    return TrainerState(
        global_step=steps_done,
        max_steps=loader.total_steps,
        epoch=loader.epochs_in(steps_done) if steps_done else 0,
        logging_steps=config.log_every,
        eval_steps=config.eval_every,
        save_steps=config.save_every,
        is_world_process_zero=context.is_main_process,
        is_local_process_zero=PartialState().is_local_main_process,
    )


def require_usable_rewards(
    rewards: Sequence[Scorer], data: Dataset | InfiniteSources | None, processor: PLMProcessor
) -> None:
    """One of our scores that applies to no row would leave the run to the other rewards, without a word."""
    if not rewards or data is None:
        return
    if isinstance(data, Dataset):
        first = processor.encoder().as_prompt(Example.from_row(data[0]))
        if idle := _first_idle(rewards, _stored_answers(data, processor)):
            raise _idle_error(idle, "no training row", first.origin, first.answers, first.row_columns)
    elif row := next(_conversations(data), None):  # Otherwise, the stream will say why it has no usable rows.
        which = f"no row of the stream, of up to {_STREAMED_ROWS:,} that were searched in each source"
        require_columns(rewards, (one.row_columns for one in _conversations(data)), f"{which},")
        answers = (list(map(_with_any_numbers, one.expected_answers)) for one in _conversations(data))
        if idle := _first_idle(rewards, answers):
            order = " If the rows that it is for come later, shuffle the data or turn streaming off."
            raise _idle_error(idle, which, row.origin, row.expected_answers, row.row_columns, order)


def _with_any_numbers(answer: str) -> str:
    """The numbers of a box or an interval need its media, but any tell which of the two it is."""
    return TIME_TAG.sub("[0, 1]", BOX_TAG.sub("[0,0,1,1]", answer))


def _first_idle(rewards: Sequence[Scorer], answers_of_rows: Iterable[Sequence[str]]) -> Scorer | None:
    for answers in answers_of_rows:
        if not (rewards := [scorer for scorer in rewards if not scorer.may_apply_to(answers)]):
            return None
    return rewards[0]


def _stored_answers(rows: Dataset, processor: PLMProcessor) -> Iterator[Sequence[str]]:
    """The column first, which is quick. Only rows that were prepared with labels have their answers in those."""
    yield from (json.loads(text.as_py() or "[]") for text in column(rows, "answers"))
    encoder = processor.encoder()
    if (pc.max(pc.list_flatten(column(rows, "labels"))).as_py() or 0) > 0:
        yield from (encoder.as_prompt(Example.from_row(row)).answers for row in rows)


def _conversations(stream: InfiniteSources) -> Iterator[Conversation]:
    return stream.spread_conversations(_STREAMED_ROWS)


def _idle_error(
    reward: Scorer, which: str, origin: str, answers: Sequence[str], row_columns: str | None, note: str = ""
) -> UsageError:
    if answers:
        problem = f"has {quoted(list(answers))}, which is not of the kind that {reward.name} compares"
        remedy = "Write the answers in that form, or take it out of rewards."
    else:
        problem = "has none"
        names = RowColumns.from_json(row_columns).others
        guess = next((name for name in names if name.lower() in LIKELY_ANSWERS), "my_column")
        remedy = f"Give the rows an answer, or take it out of rewards. {mapping_hint('answer', guess)}"
    return UsageError(
        f"The reward {reward.name} applies to {which}. It needs an accepted answer, and {origin}, for one, {problem}. "
        f"{remedy}{note}"
    )
