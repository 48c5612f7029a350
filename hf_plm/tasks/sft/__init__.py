"""Training a PLM on conversations."""

from dataclasses import replace
from functools import partial
from typing import Any

from datasets import Dataset

from hf_plm.errors import UsageError
from hf_plm.generation.prompts import answer_batch, last_prompts
from hf_plm.models.adapters import has_adapter
from hf_plm.models.attention import packed_attention_in
from hf_plm.models.digest import weights_digest
from hf_plm.models.pairing import check_pair, set_stops
from hf_plm.processor import PLMProcessor
from hf_plm.tasks.base import RunContext
from hf_plm.tasks.loading import open_model, open_processor
from hf_plm.tasks.sft.data import collate_for, run_data, sampler_for, sources_of, trial_data
from hf_plm.tasks.sft.lora import with_lora
from hf_plm.training.checkpoint import StateKey
from hf_plm.training.loss import Sums
from hf_plm.training.model_setup import (
    freeze_unused,
    labelled_loss,
    needs_tiles_always,
    part_of,
    plain_model,
    with_normalized_pixels,
)
from hf_plm.training.task import Job

_SAMPLE_ANSWER_TOKENS = 32


def build(run: RunContext, model: Any, processor: PLMProcessor | None) -> Job:
    """The slowest work comes last: paths are checked, then settings, then the data, and then the weights are loaded."""
    config = run.config
    sources = None if config.is_trial else sources_of(config)
    if has_adapter(model):
        raise UsageError("The model has a peft adapter. Give the plain model and set lora_rank, or use PLMTrainer.")
    if processor is None:
        processor = open_processor(config, for_weights=True)
    else:
        processor = replace(processor, **config.processor_settings())
        check_pair(model, processor)
        set_stops(model, processor)
    data = run_data(run, processor, *sources) if sources else trial_data(run, processor)

    stored_at = config.model if model is None and not config.vision_model else None
    if model is None:
        model = open_model(config, processor, config.seed)
    starting_weights = weights_digest(model)
    if config.packing:
        run.stack.enter_context(packed_attention_in(model))
    trainable = _trainable(run, model, processor, stored_at)
    collate = collate_for(config, processor, run.is_sharded or needs_tiles_always(trainable, run.place.ranks))
    return Job(
        trainable,
        processor,
        partial(conversation_loss, processor),
        data.feed_through(collate),
        run.held_out_feed(data.held_out, collate, partial(sampler_for, config, processor)),
        starting_weights,
        {StateKey.PROCESSOR_PREFIX + name: value for name, value in processor.encoding_settings.items()}
        | data.identity,
        rate_of=lambda name: getattr(config, f"{part_of(name)}_learning_rate", None),
        sample_answers=partial(_sample_answers, model, processor, data.held_out, config.sample_answers),
    )


def _trainable(run: RunContext, model: Any, processor: PLMProcessor, stored_at: str | None) -> Any:
    """The model with its frozen parts frozen, inside its adapter if it gets one."""
    config = run.config
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and part_of(name) not in (config.freeze or ()))
    freeze_unused(model)
    return with_lora(run, model, processor, stored_at) if config.lora_rank else model


def conversation_loss(processor: PLMProcessor, model: Any, inputs: dict[str, Any], targets: dict[str, Any]) -> Sums:
    plm = plain_model(model)
    loss, predictions = labelled_loss(plm, plm.model(**with_normalized_pixels(inputs, processor))[0], targets)
    return Sums(loss, (predictions == targets["labels"]).sum())


def _sample_answers(model: Any, processor: PLMProcessor, held_out: Dataset | None, count: int) -> list[dict[str, str]]:
    """What the model says to the first held-out rows, beside what it should."""
    samples = []
    for example in held_out.select(range(min(count, len(held_out)))) if held_out else ():
        inputs, prompts = last_prompts(processor, [example])
        for prompt in prompts:
            (answer,) = answer_batch(model, processor, inputs, _SAMPLE_ANSWER_TOKENS)
            samples.append({"origin": prompt.origin, "prediction": answer, "expected": prompt.answers[0]})
    return samples
