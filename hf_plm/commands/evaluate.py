"""`evaluate`: what a model has learned, as held-out loss and as scores of generated answers."""

import json
from pathlib import Path
from typing import NamedTuple

from torch import nn

from hf_plm.commands.classifier_scores import score_classifier
from hf_plm.commands.conversation_scores import score_conversations
from hf_plm.config.base import required
from hf_plm.config.train import EvaluateConfig, TrainConfig
from hf_plm.core.conversation import RowKind
from hf_plm.data.rejects import write_rejects
from hf_plm.errors import UsageError, plural
from hf_plm.evaluation.scored import Scored
from hf_plm.evaluation.scorers import (
    load_scorers,
)
from hf_plm.extras.classifier import is_classifier
from hf_plm.generation.coco_results import CocoResults
from hf_plm.generation.predictions import (
    EarlierPredictions,
    PredictionsFile,
    rejects_beside,
    require_own_rejects,
)
from hf_plm.log import first_rank_speaks, get_logger
from hf_plm.models.quantization import require_bitsandbytes
from hf_plm.objectives.registry import objective_named
from hf_plm.outputs import OutputFile
from hf_plm.processes import is_main_process
from hf_plm.processor import PLMProcessor
from hf_plm.reports.console import print_scores, print_tables
from hf_plm.reports.mistakes import evaluation_warnings, render_mistakes, score_table
from hf_plm.runs.settings import inherited_settings, with_run_settings
from hf_plm.sources.spec import parse_sources
from hf_plm.storage import JsonDict, content_checksum
from hf_plm.training.failures import explain_lost_processes
from hf_plm.training.launch import hand_to_launcher, launch, should_launch

logger = get_logger(__name__)

_PAGE = "a page that evaluate wrote"


def run(config: EvaluateConfig) -> int:
    results = evaluate(config)
    if not hand_to_launcher(results) and is_main_process():
        print(json.dumps(results, indent=2))
        print_scores(*score_table(results, config.group_by))
        print_tables(results)
        page = f", and the page is {config.html}" if config.html else ""
        logger.info(f"Each {'answer' if config.generate else 'loss'} is in {config.predictions}{page}.")
    return 0


@first_rank_speaks()
def evaluate(
    config: EvaluateConfig | TrainConfig, *, model: nn.Module | None = None, processor: PLMProcessor | None = None
) -> JsonDict:
    """Measure a model's loss on held-out rows, and generate and score the last answer of each.

    Args:
        config (`EvaluateConfig` or `TrainConfig`):
            The settings. Each answer is written to `config.predictions`. A run's config stands for its finished model
            and its held-out data.
        model (`PreTrainedModel`, *optional*): A model to evaluate where it is, instead of loading `config.model`.
        processor (`PLMProcessor`, *optional*): Its processor.

    Returns:
        `dict`: `rows`, `loss`, `perplexity` and `token_accuracy`. With `config.generate`, also each score, and its 95%
        interval as `NAME_low` and `NAME_high`; with `group_by`, the same for each value, under `groups`.
        Rows that the run trained on have theirs under `trained`, unless there are no others.

    Example:

    ```python
    >>> results = evaluate(EvaluateConfig(model="facebook/Perception-LM-1B", data="train.jsonl", max_new_tokens=8))
    >>> accuracy = results["exact_match"]
    ```
    """
    config, functions = with_run_settings(config)
    if (model is None) != (processor is None):
        raise UsageError("Give both model and processor, or neither.")
    if model is None:
        required(config.model, "model")
    elif config.load_in_4bit:
        logger.warning("load_in_4bit does nothing to a model in memory, which is evaluated as it is.")
    if not config.generate and objective_named(config.objective).rows is RowKind.PROMPTS:
        raise UsageError(f"The prompts of {config.objective} have no loss. Turn generate on, or set objective to sft.")
    parse_sources(required(config.data, "data"), config.datasets_yaml)
    if inherited := inherited_settings(config):
        logger.info("Evaluating with the run's own %s.", inherited)
    classifies = model is None and is_classifier(required(config.model, "model"))
    outputs = _open_outputs(config)
    if config.load_in_4bit:
        require_bitsandbytes("load_in_4bit")
    if should_launch(config):
        return launch("evaluate", config, in_memory=model is not None)
    config.warn_of_idle_settings()
    if functions:
        listed = " ".join(functions)
        logger.warning("The run was also scored by code, which runs only if you name it: --metrics %s", listed)
    scorers = load_scorers(config.metrics or (), config.strip_full_stop)
    baseline = EarlierPredictions(Path(config.baseline)) if config.baseline else None
    with explain_lost_processes():
        if classifies:
            return _report(config, score_classifier(config, scorers, baseline), outputs, is_main_process())
        parts, config = score_conversations(config, scorers, baseline, model, processor)
        return _report(config, parts, outputs, model is not None or is_main_process())  # In memory, it has no ranks.


class _Outputs(NamedTuple):
    predictions: PredictionsFile
    page: OutputFile | None
    coco_results: CocoResults | None


def _open_outputs(config: EvaluateConfig) -> _Outputs:
    """Before any work, so that none is lost."""
    require_own_rejects(config.predictions, config)
    predictions, page = PredictionsFile(config.predictions, config), None
    predictions.require_not_resumable()
    if config.html:
        page = OutputFile("html", config.html, config)
        page.require_free_for(_PAGE)
        if predictions.path == page.path:
            raise UsageError(f"html and predictions are both {config.html}. Give each its own name.")
    return _Outputs(predictions, page, CocoResults(config.coco_results, config) if config.coco_results else None)


def _report(config: EvaluateConfig, parts: list[Scored], outputs: _Outputs, writes: bool) -> JsonDict:
    """The first part has the figures. Any other is of rows that were trained on."""
    (figures, results, visuals_of, *_), (predictions, page, coco_results) = parts[0], outputs
    if parts[-1].is_trained:
        figures["trained_rows"] = parts[-1].figures["rows"]
        for record in parts[-1].records:
            record["trained"] = True
    for part in parts[1:]:
        figures["trained"] = part.figures
    if not writes:
        return figures
    records, errors = [one for part in parts for one in part.records], [one for part in parts for one in part.errors]
    if errors:
        write_rejects(rejects := rejects_beside(config.predictions), "evaluation", errors)
        logger.warning("%s proved unreadable; see %s", plural(len(errors), "more row"), rejects)
    for warning in (warnings := evaluation_warnings(config, results, figures)):
        logger.warning("%s", warning)
    if kept := predictions.replace(records, config.model):
        logger.warning("%s held the answers of another evaluation, which are now in %s.", config.predictions, kept.name)
    if coco_results:
        coco_results.write(records)
    if page:
        html = render_mistakes(results, visuals_of, figures, config, warnings)
        subject = content_checksum(json.dumps([config.model, config.as_dict()["data"]]).encode())
        if kept := page.write(html.encode(), f"{_PAGE} {subject}", keeps_other=True):
            logger.warning("%s was the page of another evaluation, which is now %s.", config.html, kept.name)
    return figures
