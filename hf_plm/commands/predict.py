"""`hf-plm generate --data`: answers to a file of rows or a folder of images, written as they come."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import torch
import xxhash
from accelerate.utils import gather_object
from datasets import Dataset, concatenate_datasets
from torch import nn

from hf_plm.config.base import required
from hf_plm.config.commands import GenerateConfig
from hf_plm.core.annotation import NO_TASK, TaskDefaults
from hf_plm.core.conversation import RowKind
from hf_plm.core.origin import Origin
from hf_plm.data.dataset import load_examples
from hf_plm.data.held_out_split import in_split
from hf_plm.data.identities import identify, prompt_identity
from hf_plm.data.labels import Labels
from hf_plm.data.rejects import write_rejects
from hf_plm.errors import DataError, UsageError, plural
from hf_plm.extras.classification import source_rows
from hf_plm.extras.classifier import Classifier, is_classifier, refuse_language_settings
from hf_plm.extras.labelled_images import read_split, unlabelled
from hf_plm.generation.coco_results import CocoResults
from hf_plm.generation.engine import AnsweredBatch, Engine
from hf_plm.generation.predictions import (
    RESUME_KEY,
    PredictionsFile,
    as_lines,
    prediction_record,
    rejects_beside,
    require_own_rejects,
)
from hf_plm.generation.sampling import Sampling
from hf_plm.log import get_logger
from hf_plm.models.configured import load_for_inference, load_processor
from hf_plm.models.devices import dtype_of, inference, resolve_precision
from hf_plm.models.quantization import require_bitsandbytes
from hf_plm.models.weights import weights_fingerprint
from hf_plm.processes import is_main_process
from hf_plm.processor import PLMProcessor
from hf_plm.processor.folder import task_defaults_in
from hf_plm.ranks import ParallelLayout, main_process_first, on_first_rank, require_same_on_all_ranks
from hf_plm.rows.media import kind_of
from hf_plm.rows.prompts import question_about
from hf_plm.runs.settings import with_models_box_format
from hf_plm.sources.files import holds_rows
from hf_plm.sources.folders import bare_media
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import DataSource, parse_sources
from hf_plm.storage import JsonDict, read_json_lines, write_atomically
from hf_plm.training.distributed import parallel_layout, start_accelerator
from hf_plm.training.failures import explain_lost_processes
from hf_plm.training.launch import hand_to_launcher, launch, should_launch

logger = get_logger(__name__)


def predict(config: GenerateConfig) -> int:
    config = with_models_box_format(config)
    predictions = PredictionsFile(config.predictions, config)
    require_own_rejects(config.predictions, config)
    coco_results = CocoResults(config.coco_results, config) if config.coco_results else None
    if config.load_in_4bit:
        require_bitsandbytes("load_in_4bit")
    if should_launch(config):
        return launch("generate", config)
    with explain_lost_processes():
        _predict(config, predictions)
    if coco_results and is_main_process():
        coco_results.write(read_json_lines(predictions.lines))
    hand_to_launcher(0)
    return 0


class _Job(NamedTuple):
    model: nn.Module
    processor: PLMProcessor | None
    identities: pa.Table  # of the rows
    answer: Callable[[list[int], list[str]], Iterator[AnsweredBatch]]  # takes some rows, and the keys of all


def _predict(config: GenerateConfig, predictions: PredictionsFile) -> None:
    path = predictions.lines
    accelerator = start_accelerator(config.precision)
    is_main = accelerator.is_main_process
    rejects = rejects_beside(config.predictions)
    with main_process_first(accelerator):
        open_job = _classifying if is_classifier(source := required(config.model, "model")) else _answering
        config = config.with_defaults(max_new_tokens=task_defaults_in(source).max_new_tokens)
        model, processor, identities, answer = open_job(
            config, accelerator.device, parallel_layout(accelerator, config)
        )
    keys = _keys(config, identities, weights_fingerprint(model), processor.task_defaults if processor else NO_TASK)
    require_same_on_all_ranks({"the rows and the model": xxhash.xxh3_64_hexdigest("".join(keys).encode())})
    precision = resolve_precision(config.precision)
    done_keys = set(on_first_rank(accelerator, _keep_earlier, path, keys, precision, config.overwrite))
    if done_keys:
        logger.info("%s already has %s, which are kept.", config.predictions, plural(len(done_keys), "answer"))

    rows, skipped = [row for row, key in enumerate(keys) if key not in done_keys], list[DataError]()
    with inference(model, dtype_of(precision)):
        for batch in answer(rows, keys):
            records = [
                prediction_record(one, processor) | {"precision": precision, RESUME_KEY: keys[one.index]}
                for one in batch.answers
            ]
            records, errors = gather_object(records), gather_object(batch.errors)
            if is_main:
                with path.open("ab") as stream:
                    stream.write(as_lines(records))
            if errors and config.on_error != "skip":
                raise errors[0]
            skipped += errors
    if is_main:
        if skipped:
            write_rejects(rejects, "generation", skipped)
            logger.warning("%s proved unreadable; see %s", plural(len(skipped), "more row"), rejects)
        count = len(_keep_earlier(path, keys, precision, overwrite=False))
        if cut := sum(record.get("stop_reason") == "length" for record in read_json_lines(path)):
            logger.warning("%s of the answers reached max_new_tokens, %s.", f"{cut:,}", config.max_new_tokens)
        if kept := predictions.finish_lines(config.model):
            logger.warning("%s held other answers, which are now in %s.", config.predictions, kept.name)
        logger.info(f"{config.predictions} has {plural(count, 'answer')}.")


def _answering(config: GenerateConfig, device: torch.device, layout: ParallelLayout) -> _Job:
    processor = load_processor(config, for_weights=True)
    examples = _read(config, processor)
    model = load_for_inference(config, processor, device)
    sampling = Sampling.from_options(
        model,
        required(config.max_new_tokens, "max_new_tokens"),
        config.batch_size,
        config.sampling_options(),
        config.json_schema,
    )
    engine = Engine(
        model,
        processor,
        sampling,
        max_tokens=config.max_tokens,
        compile=config.compile,
        layout=layout,
        likelihood=config.likelihood,
        classes=config.classes or (),
        known_classes=Labels.of(examples).classes_beside(processor.task_defaults.classes),
    )

    def answer(rows: list[int], keys: list[str]) -> Iterator[AnsweredBatch]:
        return engine.answer(examples, rows, seed_of=lambda row: (int(keys[row], 16),))

    return _Job(model, processor, identify(examples, prompt_identity), answer)


def _classifying(config: GenerateConfig, device: torch.device, layout: ParallelLayout) -> _Job:
    refuse_language_settings(config)
    sources = parse_sources(required(config.data, "data"))
    found = [] if config.split else [bare_media(source.path or "", has_question=True) for source in sources]
    images = unlabelled([file for own in found for file in own]) if found and all(found) else read_split(config, False)
    classifier = Classifier.load(required(config.model, "model"), device)
    identities = source_rows(images).identities
    return _Job(
        classifier.model, None, identities, lambda rows, _: classifier.answer(images, rows, config.batch_size, layout)
    )


def _read(config: GenerateConfig, processor: PLMProcessor) -> Dataset:
    options = replace(ReadOptions.from_config(config, RowKind.PROMPTS), teaches=False)
    options = options.asking_as(processor.task_defaults)
    datasets, is_asked = [], config.prompt is not None or config.caption is not None
    # A model that has no question of its own can only be meant to read them.
    has_rows = partial(holds_rows, encoding=options.encoding, known=options.known_columns) if options.prompt else bool
    for source in in_split(parse_sources(required(config.data, "data"), config.datasets_yaml), options):
        own = options
        if files := [] if config.split else bare_media(source.path or "", is_asked, has_rows):
            rows = [_row_about(file, options.prompt, config.caption) for file in files]
            source, own = DataSource(rows), replace(options, keep_columns=False)
        elif config.caption is not None:
            raise UsageError("caption is for images and videos that have no rows. Give each row a sentence instead.")
        datasets.append(load_examples([source], processor, own, rejects_beside(config.predictions)).examples)
    return concatenate_datasets(datasets)


def _row_about(file: Path, prompt: str | None, caption: str | None) -> JsonDict:
    """In the columns of `read_conversations`, in which a row has its own origin."""
    question, annotation = question_about(kind_of(file) == "video", prompt, caption)
    messages = [{"role": "user", "content": question}]
    media = [{"kind": kind_of(file), "path": str(file.absolute())}]
    row = {"messages": messages, "media": media, "regions": None, "answers": [], "origin": str(file)}
    return row | ({"annotation": annotation.to_json()} if annotation.kind else {})


def _keys(config: GenerateConfig, identities: pa.Table, model: str, task: TaskDefaults) -> list[str]:
    settings: list[object] = [
        model,
        config.max_new_tokens,
        config.temperature,
        config.seed if config.temperature else 0,
    ]
    settings += [config.json_schema] if config.json_schema is not None else []
    settings += [config.likelihood, config.classes] if config.classes or not config.likelihood else []
    settings += [task.kind, task.classes] if task.kind or task.classes else []
    keys, seen = [], dict[str, int]()
    for row in identities.select(["origin", "content", "digests"]).to_pylist():
        text = json.dumps([*settings, Origin(row["origin"]).short, row["content"], row["digests"]])
        seen[text] = seen.get(text, 0) + 1  # A row may be given twice.
        keys.append(xxhash.xxh3_64_hexdigest(f"{text}{seen[text]}".encode()))
    return keys


def _keep_earlier(path: Path, keys: list[str], precision: str, overwrite: bool) -> list[str]:
    """Rewrite the file in the order of the rows, without any line that was cut short. Returns the keys that it has."""
    records = {} if overwrite else {record.get(RESUME_KEY): record for record in read_json_lines(path)}
    if others := records.keys() - set(keys):
        raise UsageError(
            f"{path} has {plural(len(others), 'answer')} for other rows, another model or other settings, such as "
            f"{records[others.pop()].get('origin')}. Choose another predictions file, or add --overwrite."
        )
    if precisions := {record.get("precision", precision) for record in records.values()} - {precision}:
        raise UsageError(
            f"{path} has answers in the precision {precisions.pop()}, and it is now {precision}. Put that back, choose "
            "another predictions file, or add --overwrite."
        )
    kept = [key for key in keys if key in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, as_lines(records[key] for key in kept))
    return kept
