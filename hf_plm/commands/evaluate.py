"""`evaluate`: what a PLM has learned, as held-out loss and as scores of generated answers."""

import json
import logging
import math
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset, concatenate_datasets

from hf_plm.batching.loader import Batches, Placement, loaded
from hf_plm.config import EvaluateConfig
from hf_plm.data.columns import column
from hf_plm.data.rejects import skips, write_rejects
from hf_plm.errors import DataError, UsageError
from hf_plm.generation.prompts import Prompt, answer_batch, last_prompts
from hf_plm.generation.scores import scores
from hf_plm.models.attention import packed_attention_in
from hf_plm.processes import is_first_rank
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.tasks.base import evaluation_feed
from hf_plm.tasks.loading import data_sources, open_examples, open_model, open_processor
from hf_plm.tasks.sft import conversation_loss
from hf_plm.tasks.sft.data import collate_for, sampler_for
from hf_plm.training import step as stepping
from hf_plm.training.distributed import first_rank_first, placement, start_accelerator
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.memory import halve_frozen_matrices
from hf_plm.training.task import Objective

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
    mix, predictions = data_sources(config), Path(config.predictions)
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
    evaluation = _Evaluation(accelerator, place, config, model, processor, examples)
    results = evaluation.losses(rejects)
    if config.generate:
        records = evaluation.answers()
        if accelerator.is_main_process:
            predictions.parent.mkdir(parents=True, exist_ok=True)
            with predictions.open("w", encoding="utf-8") as stream:
                stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        results |= {name: sum(record[name] for record in records) / len(records) for name in scores("", [""])}
    return results


def _require_replaceable(path: Path) -> None:
    """Only earlier predictions are overwritten."""
    if path.is_file():
        with path.open("rb") as stream:
            line = stream.readline()
        if not line or (line.startswith(b'{"origin": ') and b'"prediction": ' in line):
            return
    if path.exists():
        raise UsageError(f"predictions is {path}, which exists and holds something else. Choose another file.")


@dataclass
class _Evaluation:
    accelerator: Accelerator
    place: Placement
    config: EvaluateConfig
    model: Any
    processor: PLMProcessor
    examples: Dataset

    def losses(self, rejects: Path) -> dict[str, float]:
        config, processor = self.config, self.processor
        planner = partial(sampler_for, config, processor)
        feed = evaluation_feed(self.examples, collate_for(config, processor), planner, self.place)
        objective = Objective(self.model, partial(conversation_loss, processor)).eval()
        bad_rows: list[DataError] = []
        skipped = bad_rows.extend if skips(config.on_error) else None
        with packed_attention_in(self.model) if config.packing else nullcontext():
            means = stepping.evaluate(self.accelerator, objective, feed, skipped)
        if bad_rows and self.accelerator.is_main_process:
            write_rejects(rejects, "evaluation", bad_rows)
            logger.warning("%d more rows proved unreadable, and are in %s", len(bad_rows), rejects)
        return {
            "rows": len(self.examples) - len(bad_rows),
            "loss": means["loss"],
            "perplexity": math.exp(min(means["loss"], 700)),
            "token_accuracy": means["accuracy"],
        }

    def answers(self) -> list[dict[str, Any]]:
        """A record for each row, in the data's order. The batches are the same with any number of ranks."""
        place, size = self.place, self.config.batch_size
        order = (
            column(self.examples, "length").to_numpy().argsort(stable=True).tolist()[::-1]
        )  # so there is little padding
        own = [order[start : start + size] for start in range(0, len(order), size)][place.rank :: place.ranks]
        asked = loaded(Batches(self.examples, partial(_prompts, self.processor)), place, [(rows, 0) for rows in own])
        shown = stepping.with_progress(self.accelerator, asked, "Answering", len(own))
        records = []
        with closing(asked), self.accelerator.autocast():
            for (inputs, prompts), rows in zip(shown, own, strict=True):
                answers = (
                    answer_batch(self.model, self.processor, inputs, self.config.max_new_tokens) if prompts else []
                )
                records += [(rows[one.row], _record(one, answer)) for one, answer in zip(prompts, answers, strict=True)]
        return [record for _, record in sorted(gather_object(records), key=lambda item: item[0])]


def _prompts(processor: PLMProcessor, rows: Sequence[Example], seed: int) -> tuple[dict[str, Any], list[Prompt]]:
    return last_prompts(processor, rows)


def _record(prompt: Prompt, answer: str) -> dict[str, Any]:
    record = {"origin": prompt.origin, "prompt": prompt.text, "prediction": answer, "answers": prompt.answers}
    return record | scores(answer, prompt.answers)
