"""`evaluate`: what a PLM has learned, as held-out loss and as scores of generated answers."""

import io
import json
import logging
import math
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset, concatenate_datasets

from hf_plm.batching.feeds import Batches, Placement, loaded
from hf_plm.config import EvaluateConfig
from hf_plm.data.columns import column
from hf_plm.data.rejects import skips, write_rejects
from hf_plm.errors import DataError, UsageError
from hf_plm.models.attention import packed_attention_in
from hf_plm.models.generate import Prompt, answer_batch, last_prompts
from hf_plm.processes import is_first_rank
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.recipes.context import evaluation_feed
from hf_plm.recipes.conversation import conversation_loss
from hf_plm.recipes.conversation_data import collate_for, sampler_for
from hf_plm.recipes.opening import data_sources, open_examples, open_model, open_processor
from hf_plm.scoring import scores
from hf_plm.training import stepping
from hf_plm.training.job import Objective
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.memory import halve_frozen_matrices
from hf_plm.training.ranks import first_rank_first, placement, start_accelerator

logger = logging.getLogger(__name__)


def run(config: EvaluateConfig) -> int:
    results = evaluate(config)
    if not hand_to_launcher(results) and is_first_rank():
        print(json.dumps(results, indent=2))
        if config.generate:
            print(f"Each answer is in {config.predictions}.", file=sys.stderr)
    return 0


def evaluate(config: EvaluateConfig) -> dict[str, float]:
    """Loss, perplexity and token accuracy; and exact match, ANLS and relaxed accuracy of each row's last answer."""
    config.required("model")
    mix, predictions = data_sources(config), Path(config.predictions).expanduser()
    if config.generate:
        _require_replaceable(predictions)
    if should_launch(config):
        return launch("evaluate", config)
    accelerator = start_accelerator(config.precision)
    place, rejects = placement(accelerator, config), predictions.with_suffix(".rejects.jsonl")

    def open_all() -> tuple[PLMProcessor, Dataset, Any]:
        processor = open_processor(config, for_weights=True)
        sources = [open_examples(config, [one], processor, rejects, quiet=place.rank > 0).examples for one in mix]
        return processor, concatenate_datasets(sources), open_model(config, processor).requires_grad_(False).eval()

    processor, examples, model = first_rank_first(accelerator, open_all)
    if accelerator.mixed_precision == "bf16":
        halve_frozen_matrices(model)
    model.to(accelerator.device)
    results = _losses(accelerator, config, model, processor, examples, place, rejects)
    if config.generate:
        records = _answers(accelerator, config, model, processor, examples, place)
        if accelerator.is_main_process:
            predictions.parent.mkdir(parents=True, exist_ok=True)
            with predictions.open("w", encoding="utf-8") as stream:
                stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        results |= {name: sum(record[name] for record in records) / len(records) for name in scores("", [""])}
    return results


def _losses(
    accelerator: Accelerator,
    config: EvaluateConfig,
    model: Any,
    processor: PLMProcessor,
    examples: Dataset,
    place: Placement,
    rejects: Path,
) -> dict[str, float]:
    bad_rows: list[DataError] = []
    feed = evaluation_feed(examples, collate_for(config, processor), partial(sampler_for, config, processor), place)
    objective = Objective(model, partial(conversation_loss, processor)).eval()
    with packed_attention_in(model) if config.packing else nullcontext():
        means = stepping.evaluate(accelerator, objective, feed, bad_rows.extend if skips(config.on_error) else None)
    if bad_rows and accelerator.is_main_process:
        write_rejects(rejects, "evaluation", bad_rows)
        logger.warning("%d more rows proved unreadable, and are in %s", len(bad_rows), rejects)
    return {
        "rows": len(examples) - len(bad_rows),
        "loss": means["loss"],
        "perplexity": math.exp(min(means["loss"], 700)),
        "token_accuracy": means["accuracy"],
    }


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
    asked = loaded(Batches(examples, partial(_prompts, processor)), place, [(rows, 0) for rows in own])
    records = []
    with closing(asked), accelerator.autocast():
        for (inputs, prompts), rows in zip(
            stepping.with_progress(accelerator, asked, "Answering", len(own)), own, strict=True
        ):
            answers = answer_batch(model, processor, inputs, config.max_new_tokens) if prompts else []
            for prompt, answer in zip(prompts, answers, strict=True):
                record = {
                    "origin": prompt.origin,
                    "prompt": prompt.text,
                    "prediction": answer,
                    "answers": prompt.answers,
                }
                records.append((rows[prompt.row], record | scores(answer, prompt.answers)))
    return [record for _, record in sorted(gather_object(records), key=lambda item: item[0])]


def _prompts(processor: PLMProcessor, rows: Sequence[Example], seed: int) -> tuple[dict[str, Any], list[Prompt]]:
    return last_prompts(processor, rows)
