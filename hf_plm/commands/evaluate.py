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

from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset, concatenate_datasets
from transformers import PerceptionLMForConditionalGeneration

from hf_plm.batching.loader import CollatedDataset, ParallelLayout, load_in_workers
from hf_plm.batching.samplers import BatchBudget
from hf_plm.config import EvaluateConfig
from hf_plm.config.base import required
from hf_plm.data.columns import column
from hf_plm.data.prepare import load_examples
from hf_plm.data.rejects import write_rejects
from hf_plm.data.sources import DataSource, ReadOptions, parse_sources
from hf_plm.errors import DataError, UsageError, escape
from hf_plm.generation.answers import Question, generate_answers, last_questions
from hf_plm.generation.scores import SCORES, score_answer
from hf_plm.models.attention import use_packed_attention
from hf_plm.models.precision import fast_products
from hf_plm.processes import is_main_process
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Row
from hf_plm.storage import JsonDict
from hf_plm.tasks.base import eval_loader
from hf_plm.tasks.loading import load_for_inference, load_processor
from hf_plm.tasks.sft.data import ConversationCollator
from hf_plm.training.distributed import (
    compute_dtype,
    main_process_first,
    parallel_layout,
    require_same_on_all_ranks,
    start_accelerator,
)
from hf_plm.training.failures import explain_lost_processes
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.loss import next_token_loss
from hf_plm.training.model_setup import require_bitsandbytes
from hf_plm.training.step import evaluate_loss, with_progress
from hf_plm.training.task import ModelWithLoss

logger = logging.getLogger(__name__)


def run(config: EvaluateConfig) -> int:
    results = evaluate(config)
    if not hand_to_launcher(results) and is_main_process():
        print(json.dumps(results, indent=2))
        if config.generate:
            print(escape(f"Each answer is in {config.predictions}."), file=sys.stderr)
    return 0


def evaluate(config: EvaluateConfig) -> dict[str, float]:
    """Measure a PLM's loss on held-out rows, and generate and score the last answer of each.

    Args:
        config (`EvaluateConfig`): The settings. Each answer is written to `config.predictions`.

    Returns:
        `dict[str, float]`: `rows`, `loss`, `perplexity` and `token_accuracy`; with `config.generate`, also
        `exact_match`, `anls` and `relaxed_accuracy`.

    Example:

    ```python
    >>> results = evaluate(EvaluateConfig(model="facebook/Perception-LM-1B", data="train.jsonl", max_new_tokens=8))
    >>> accuracy = results["exact_match"]
    ```
    """
    required(config.model, "model")
    sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
    predictions = Path(config.predictions)
    if config.generate:
        _require_replaceable(predictions)
    if config.load_in_4bit:
        require_bitsandbytes("load_in_4bit")
    if should_launch(config):
        return launch("evaluate", config)
    config.warn_of_idle_settings()
    with explain_lost_processes():
        return _evaluate(config, sources, predictions)


def _evaluate(config: EvaluateConfig, sources: list[DataSource], predictions: Path) -> dict[str, float]:
    accelerator = start_accelerator(config.precision)
    dtype = compute_dtype(accelerator)
    rejects = predictions.with_suffix(".rejects.jsonl")
    with main_process_first(accelerator):
        processor = load_processor(config, for_weights=True)
        options, quiet = ReadOptions.from_config(config), not accelerator.is_main_process
        datasets = [load_examples([source], processor, options, rejects, quiet).examples for source in sources]
        model = load_for_inference(config, processor, accelerator.device, dtype, config.load_in_4bit)
    layout = parallel_layout(accelerator, config)
    require_same_on_all_ranks({"the number of rows": sum(map(len, datasets))})
    evaluation = _Evaluation(accelerator, layout, config, model, processor, concatenate_datasets(datasets))
    with fast_products(accelerator.device, dtype):
        results = evaluation.losses(rejects)
        records = evaluation.answers() if config.generate else []
    if config.generate:
        if accelerator.is_main_process:
            predictions.parent.mkdir(parents=True, exist_ok=True)
            with predictions.open("w", encoding="utf-8") as stream:
                stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        results |= {name: sum(record[name] for record in records) / len(records) for name in SCORES}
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
    layout: ParallelLayout
    config: EvaluateConfig
    model: PerceptionLMForConditionalGeneration
    processor: PLMProcessor
    examples: Dataset

    def losses(self, rejects: Path) -> dict[str, float]:
        budget = BatchBudget.from_config(self.config, self.processor.max_length)
        loader = eval_loader(self.examples, ConversationCollator(self.processor, budget), budget.sampler, self.layout)
        bad_rows: list[DataError] = []

        def on_bad_rows(errors: list[DataError]) -> None:
            if self.config.on_error != "skip":
                raise errors[0]
            bad_rows.extend(errors)

        with use_packed_attention(self.model) if budget.packing else nullcontext():
            model_with_loss = ModelWithLoss(self.model, next_token_loss).eval()
            means = evaluate_loss(self.accelerator, model_with_loss, loader, on_bad_rows)
        if bad_rows and self.accelerator.is_main_process:
            write_rejects(rejects, "evaluation", bad_rows)
            logger.warning("%d more rows proved unreadable, and are in %s", len(bad_rows), rejects)
        return {
            "rows": len(self.examples) - len(bad_rows),
            "loss": means["loss"],
            "perplexity": math.exp(min(means["loss"], 700)),  # Any more would overflow.
            "token_accuracy": means["accuracy"],
        }

    def answers(self) -> list[JsonDict]:
        """A record for each row, in the data's order. The batches are the same with any number of ranks."""
        layout, size = self.layout, self.config.batch_size
        # Longest first, so that a batch has little padding.
        order = column(self.examples, "length").to_numpy().argsort(stable=True).tolist()[::-1]
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        own = batches[layout.rank :: layout.world_size]
        dataset = CollatedDataset(self.examples, partial(_collate_questions, self.processor))
        records = []
        with closing(load_in_workers(dataset, layout, [(rows, 0) for rows in own])) as loaded:
            for questions, rows in zip(
                with_progress(self.accelerator, loaded, "Answering", len(own)), own, strict=True
            ):
                prompts = [question.prompt for question in questions]
                with self.accelerator.autocast():
                    answers = generate_answers(self.model, self.processor, prompts, self.config.max_new_tokens)
                for question, answer in zip(questions, answers, strict=True):
                    records.append((rows[question.row], _record(question, answer)))
        return [record for _, record in sorted(gather_object(records), key=lambda item: item[0])]


def _collate_questions(processor: PLMProcessor, rows: Sequence[Row], seed: int) -> list[Question]:
    return last_questions(processor, rows)


def _record(question: Question, answer: str) -> JsonDict:
    record = {"origin": question.origin, "prompt": question.text, "prediction": answer, "answers": question.answers}
    return record | score_answer(answer, question.answers)
