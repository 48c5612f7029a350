"""`evaluate` for a vision-language model: the loss of its rows, and their answers, in one pass where it can be."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from torch import nn

from hf_plm.batching.budget import BatchBudget, ExampleSizes
from hf_plm.batching.collator import Packer
from hf_plm.config.train import EvaluateConfig
from hf_plm.core.annotation import NO_TASK, TaskDefaults
from hf_plm.core.conversation import RowKind
from hf_plm.data.held_out_split import scored_sources
from hf_plm.data.labels import Labels
from hf_plm.errors import UsageError, first_few
from hf_plm.evaluation.evaluator import Evaluation, Evaluator, Score, batches_in, held_out_loader
from hf_plm.evaluation.held_out import EvalRows, SwappedMedia, load_eval_rows
from hf_plm.evaluation.labels import LabelFit, LabelFits
from hf_plm.evaluation.scored import Scored, loss_figures, score_with_baseline
from hf_plm.evaluation.scorers import (
    Scorer,
    default_scorers,
    expected_in,
    require_columns,
    room_for_answers,
)
from hf_plm.families.layout import OWN_FILE
from hf_plm.generation.engine import Engine
from hf_plm.generation.predictions import (
    EarlierPredictions,
    rejects_beside,
    unanswered_record,
)
from hf_plm.generation.sampling import Sampling
from hf_plm.hub import find_file
from hf_plm.models.attention import supports_packed_attention, use_packed_attention
from hf_plm.models.configured import load_for_inference, load_processor
from hf_plm.models.devices import dtype_of, inference
from hf_plm.models.families import family_of
from hf_plm.models.forward import open_feature_cache
from hf_plm.objectives.registry import objective_named
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import ROW_COLUMNS, Example
from hf_plm.processor.folder import task_defaults_in
from hf_plm.ranks import ParallelLayout, main_process_first, require_same_on_all_ranks
from hf_plm.rows.row_columns import RowColumns
from hf_plm.run_folder import run_holding
from hf_plm.sources.arrow import column
from hf_plm.sources.options import ReadOptions
from hf_plm.tokenizer import PLMTokenizer
from hf_plm.training.distributed import parallel_layout, start_accelerator


def score_conversations(
    config: EvaluateConfig,
    scorers: list[Scorer],
    baseline: EarlierPredictions | None,
    model: nn.Module | None,
    processor: PLMProcessor | None,
) -> tuple[list[Scored], EvaluateConfig]:
    """The config gets the settings that follow from the rows."""
    dtype = None if model is not None and config.precision == "auto" else dtype_of(config.precision)
    if model is not None and processor is not None:  # It may be in the middle of training, so no ranks are started.
        processor = processor.with_settings(config.processor_settings())
        family_of(model).require_inputs(processor.image_layout)
        layout = ParallelLayout(num_workers=config.num_workers or 0)
        rows = _read(config, processor, task := _task(config, processor), scorers)
    else:
        accelerator = start_accelerator(config.precision)
        layout = parallel_layout(accelerator, config)
        with main_process_first(accelerator):
            processor = load_processor(config, for_weights=True)
            rows = _read(config, processor, task := _task(config, processor), scorers)
            model = load_for_inference(config, processor, accelerator.device)
        require_same_on_all_ranks({"the number of rows": len(rows.examples)})

    labels = Labels.of(rows.examples)
    if config.generate:
        scorers = [one.among(labels.kinds) for one in scorers]
        scorers = scorers or default_scorers(list(expected_in(rows.examples, processor)), config.strip_full_stop)
    if config.generate and not config.max_new_tokens:
        config = config.with_defaults(max_new_tokens=room_for_answers(rows.examples, processor))
    engine = _engine(config, model, processor, layout, dtype, labels.classes_beside(task.classes))
    with inference(model, dtype):
        return [_score_rows(config, engine, part, scorers, baseline) for part in rows.parts()], config


def _score_rows(
    config: EvaluateConfig, engine: Engine, rows: EvalRows, scorers: list[Scorer], baseline: EarlierPredictions | None
) -> Scored:
    score, sizes = partial(score_with_baseline, scorers, engine.processor), ExampleSizes.of(rows.examples)
    others = SwappedMedia(rows.examples, rows.images, sizes.tiles > 0) if config.swap_media else None
    evaluation, fits = _measure(config, engine, rows.examples, sizes, partial(score, baseline))
    means = evaluation.require_sound().means
    figures = loss_figures(means["loss"]) | {"token_accuracy": means["accuracy"]} if means else {}
    if others:
        swapped, _ = _measure(
            config, engine, others, sizes, lambda some, log: score(None, others.with_own_media(some), log)
        )
        figures |= {f"swapped_{name}": value for name, value in swapped.means.items() if name == "loss"}
        for row in swapped.answers.keys() & evaluation.answers.keys():
            record, scores, _ = swapped.answers[row]
            evaluation.answers[row].record["swapped"] = {"prediction": record["prediction"], **scores}
    scored = Scored.of(evaluation, rows, scorers, fits, figures, lambda row: Example.from_row(row).visuals)
    if config.generate:
        return scored
    encoder = engine.processor.encoder()
    prompts = ((encoder.as_prompt(Example.from_row(rows.examples[row])), fit) for row, fit in sorted(fits.items()))
    return scored._replace(records=[unanswered_record(one, engine.processor) | fit._asdict() for one, fit in prompts])


def _read(config: EvaluateConfig, processor: PLMProcessor, task: TaskDefaults, scorers: list[Scorer]) -> EvalRows:
    # Of a pair, the chosen answer is evaluated.
    rows_of_run = objective_named(config.objective).rows
    kind = RowKind.PROMPTS if rows_of_run is RowKind.PROMPTS else RowKind.ANSWERS
    used = [name for scorer in scorers for name in scorer.columns] + [config.group_by or ""]
    options = ReadOptions.from_config(config, kind).using(filter(None, used))
    options = replace(options, teaches=bool(config.eval_share))  # A share is taken of the rows that training takes.
    options = options.asking_as(task)
    sources = scored_sources(config, options)
    rows = load_eval_rows(config, sources, processor, options, rejects_beside(config.predictions), rows_of_run)
    require_columns(scorers, rows.examples)
    return rows._replace(groups=_values_in(rows.examples, config.group_by) if config.group_by else None)


def _task(config: EvaluateConfig, processor: PLMProcessor) -> TaskDefaults:
    """A base model is compared with its run under the same question and system text, and among the same classes."""
    task = task_defaults_in(run) if (run := config.run) else NO_TASK
    task = processor.task_defaults if task == NO_TASK else task
    # The run's own tokenizer has that text as its default.
    if task.system is None and run and run_holding(Path(config.model or "")) != Path(run) and find_file(run, OWN_FILE):
        return task._replace(system=PLMTokenizer.from_pretrained(run).default_system)
    return task


def _engine(
    config: EvaluateConfig,
    model: nn.Module,
    processor: PLMProcessor,
    layout: ParallelLayout,
    dtype: torch.dtype | None,
    known_classes: list[str],
) -> Engine:
    family, cache = family_of(model), None
    if limit := config.feature_cache_limit:
        cache = open_feature_cache(family, processor, family.model.device, dtype or family.model.dtype, limit)
    sampling = Sampling.from_options(model, config.max_new_tokens or 1, config.batch_size, {}, config.json_schema)
    return Engine(
        model,
        processor,
        sampling,
        max_tokens=config.max_tokens,
        max_tiles=config.max_batch_tiles,
        compile=config.compile,
        layout=layout,
        feature_cache=cache,
        likelihood=config.likelihood,
        classes=config.classes or (),
        known_classes=known_classes,
    )


def _measure(
    config: EvaluateConfig, engine: Engine, examples: Dataset, sizes: ExampleSizes, score: Score
) -> tuple[Evaluation, dict[int, LabelFit]]:
    fits = LabelFits(engine.model)
    evaluation = _passes(config, engine, examples, sizes, score, fits)
    return evaluation, dict(engine.layout.gather(list(fits.by_row.items())))


def _passes(
    config: EvaluateConfig, engine: Engine, examples: Dataset, sizes: ExampleSizes, score: Score, fits: LabelFits
) -> Evaluation:
    evaluator = Evaluator(engine.layout, stops_at_bad_row=config.on_error != "skip")
    if objective_named(config.objective).rows is RowKind.PROMPTS:  # They have no loss.
        return evaluator.answers(engine.answer(examples, sizes=sizes), score)
    has_own_batches = not config.packing or config.micro_batch_size or config.max_batch_tiles
    if config.generate and not (has_own_batches or engine.uses_stock_generate):
        batches = engine.answer(examples, sizes=sizes, with_labels=True)
        return evaluator.answers(batches, score, fits.loss)

    inner, budget = family_of(engine.model).model, BatchBudget.from_config(config, engine.processor.max_length)
    if not supports_packed_attention(inner):
        budget = replace(budget, packing=False, share_prefix=False)
    packer = Packer(engine.processor, budget.packing, feature_cache=engine.feature_cache)
    sampler = budget.sampler(sizes, engine.layout.world_size, 0)
    loader = held_out_loader(examples, packer, sampler, engine.layout)
    indices = (step[engine.layout.rank] for step in sampler.steps(0))
    with use_packed_attention(inner) if budget.packing else nullcontext():
        losses = evaluator.loss(batches_in(loader), lambda batch: fits.loss(batch.to(inner.device), next(indices)))
    if not config.generate:
        return losses
    answers = evaluator.answers(engine.answer(examples, sizes=sizes), score)
    errors = {error.origin: error for error in (*losses.errors, *answers.errors)}
    return replace(losses, answers=answers.answers, logged=answers.logged, errors=list(errors.values()))


def _values_in(examples: Dataset, name: str) -> list[object]:
    stored = column(examples, ROW_COLUMNS).to_pylist() if ROW_COLUMNS in examples.column_names else []
    values = [RowColumns.from_json(text).find(name) for text in stored]
    if all(value is None for value in values):
        known = first_few(list(RowColumns.from_json(stored[0]).values), 20) if stored else ""
        remedy = (
            f"The first has: {known}."
            if known
            else "Prepared data keeps no columns; give the files that it was made from."
        )
        raise UsageError(f"group_by is {name}, but no row has that column. {remedy}")
    return values
