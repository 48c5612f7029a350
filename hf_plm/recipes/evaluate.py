"""`evaluate`: what a PLM has learned, as held-out loss and as scores of generated answers."""

import io
import json
import logging
import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset, concatenate_datasets
from tqdm.auto import tqdm

from hf_plm.config import EvaluateConfig
from hf_plm.data.columns import column
from hf_plm.data.feeds import Placement, PlannedFeed
from hf_plm.data.microbatch import Microbatch
from hf_plm.data.mixtures import ingredients
from hf_plm.data.reading.sources import require_present
from hf_plm.data.rejects import write_rejects
from hf_plm.errors import DataError, UsageError
from hf_plm.models.attention import packed_attention_in
from hf_plm.models.generate import answer_batch, last_prompts
from hf_plm.processor import PLMProcessor
from hf_plm.processor.processor import Example
from hf_plm.recipes.conversation import conversation_loss
from hf_plm.recipes.conversation_data import collate_for, sampler_for
from hf_plm.recipes.opening import open_examples, open_model, open_processor
from hf_plm.recipes.setting import evaluation_feed
from hf_plm.scoring import scores
from hf_plm.training import stepping
from hf_plm.training.job import Objective
from hf_plm.training.optimizer import halve_frozen_matrices
from hf_plm.training.ranks import first_rank_first, placement, start_accelerator

logger = logging.getLogger(__name__)


def evaluate(config: EvaluateConfig) -> dict[str, float]:
    """Loss, perplexity and token accuracy; and exact match, ANLS and relaxed accuracy of each row's last answer."""
    config.require("model", "data")
    mix = ingredients(config.data, config.datasets_yaml)
    for ingredient in mix:
        require_present(ingredient.source)
    accelerator = start_accelerator(config.precision)
    place, predictions = placement(accelerator, config), Path(config.predictions).expanduser()
    if config.generate:
        _require_replaceable(predictions)
    rejects = predictions.with_suffix(".rejects.jsonl")

    def open_all() -> tuple[PLMProcessor, Any, Dataset]:
        processor = open_processor(config)
        model = open_model(config, processor)
        sources = [
            open_examples(config, one, processor, rejects, not accelerator.is_main_process).examples for one in mix
        ]
        return processor, model.requires_grad_(False).eval(), concatenate_datasets(sources)

    processor, model, examples = first_rank_first(accelerator, open_all)
    if accelerator.mixed_precision == "bf16":
        halve_frozen_matrices(model)
    model.to(accelerator.device)
    bad_rows: list[DataError] = []
    skipped = bad_rows.extend if config.on_error == "skip" else None
    feed = evaluation_feed(examples, collate_for(config, processor), partial(sampler_for, config, processor), place)
    assert feed
    with packed_attention_in(model) if config.packing else nullcontext():
        teacher_forced = stepping.evaluate(
            accelerator, Objective(model, partial(conversation_loss, processor)).eval(), feed, skipped
        )
    if bad_rows and accelerator.is_main_process:
        write_rejects(rejects, "evaluation", bad_rows)
        logger.warning("%d more rows proved unreadable, and are in %s", len(bad_rows), rejects)
    results = {
        "rows": len(examples) - len(bad_rows),
        "loss": teacher_forced["loss"],
        "perplexity": math.exp(min(teacher_forced["loss"], 700)),
        "token_accuracy": teacher_forced["accuracy"],
    }
    if config.generate:
        records = _answers(accelerator, config, model, processor, examples, place)
        if accelerator.is_main_process:
            predictions.parent.mkdir(parents=True, exist_ok=True)
            predictions.write_text(
                "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8"
            )
        results |= {name: sum(record[name] for record in records) / len(records) for name in scores("", [""])}
    return results


def _require_replaceable(path: Path) -> None:
    """Only earlier predictions are overwritten."""
    if path.exists():
        with path.open("rb") if path.is_file() else io.BytesIO(b"a folder") as stream:
            start = stream.readline()
        if start and not (start.startswith(b'{"origin": ') and b'"prediction": ' in start):
            raise UsageError(f"predictions is {path}, which exists and holds something else. Choose another file.")


def _answers(
    accelerator: Accelerator,
    config: EvaluateConfig,
    model: Any,
    processor: PLMProcessor,
    examples: Dataset,
    place: Placement,
) -> list[dict[str, Any]]:
    """A record for each row, in the data's order. The batches are the same with any number of ranks."""
    order = column(examples, "length").to_numpy().argsort(stable=True).tolist()[::-1]  # longest first: little padding
    batches = [order[start : start + config.batch_size] for start in range(0, len(order), config.batch_size)]
    own = batches[place.rank :: place.ranks]
    feed = PlannedFeed(
        examples, partial(_prompts, processor), lambda _: [[batch] for batch in own], replace(place, rank=0, ranks=1)
    )
    records = []
    with closing(feed.steps()) as steps, accelerator.autocast():
        shown = tqdm(steps, "Answering", len(own), leave=False, disable=None if accelerator.is_main_process else True)
        for (batch,), rows in zip(shown, own, strict=True):
            answers = answer_batch(model, processor, batch.inputs, config.max_new_tokens) if batch.inputs else []
            for prompt, answer in zip(batch.targets["prompts"], answers, strict=True):
                record = {
                    "origin": prompt.origin,
                    "prompt": prompt.text,
                    "prediction": answer,
                    "answers": prompt.answers,
                }
                records.append((rows[prompt.row], record | scores(answer, prompt.answers)))
    return [record for _, record in sorted(gather_object(records), key=lambda item: item[0])]


def _prompts(processor: PLMProcessor, rows: Sequence[Example], seed: int) -> Microbatch:
    inputs, prompts = last_prompts(processor, rows)
    return Microbatch(inputs, {"prompts": prompts}, 0, 0)
