"""Training a PLM on conversations."""

from dataclasses import replace
from functools import partial
from typing import Any

from datasets import Dataset

from hf_plm.errors import UsageError, quoted
from hf_plm.models.attention import packed_attention_in
from hf_plm.models.generate import answer_batch, last_prompts
from hf_plm.models.load import check_pair, load_model
from hf_plm.processor import PLMProcessor
from hf_plm.recipes.conversation_data import RunData, collate_for, run_data, sampler_for, sources_of
from hf_plm.recipes.lora import with_lora
from hf_plm.recipes.opening import open_model, open_processor
from hf_plm.recipes.setting import Setting, evaluation_feed, weights_digest
from hf_plm.recipes.trial import worst_case_examples
from hf_plm.training.job import Job
from hf_plm.training.loss import Sums
from hf_plm.training.plm import (
    freeze_unused,
    labelled_loss,
    needs_tiles_always,
    part_of,
    plain_model,
    trained_parts,
    with_normalized_pixels,
)

_SAMPLE_ANSWER_TOKENS = 32


def build(setting: Setting, model: Any, processor: PLMProcessor | None) -> Job:
    config = setting.config
    if not config.is_trial:
        sources_of(config)
    if hasattr(model, "peft_config"):
        raise UsageError("The model has a peft adapter. Give the plain model and set lora_rank, or use PLMTrainer.")
    source = config.model if model is None and not config.vision_model else None
    if processor is None:
        processor = open_processor(config)
        model = open_model(config, processor, config.seed)
    else:
        processor = replace(processor, **config.processor_settings())
        check_pair(model, processor)
    identity = {f"the processor's {name}": value for name, value in processor.encoding_settings.items()}
    identity["the model"] = weights_digest(model)
    if config.packing:
        setting.stack.enter_context(packed_attention_in(model))
    trainable = _trainable(setting, model, processor, source)

    always_tiles = setting.is_sharded or needs_tiles_always(trainable, setting.place.ranks)
    collate = collate_for(config, processor, always_tiles)
    if config.is_trial:
        data = RunData(setting.trial_feed(worst_case_examples(config, processor), collate), None, {})
    else:
        data = run_data(setting, processor, collate)
    return Job(
        trainable,
        processor,
        partial(conversation_loss, processor),
        data.feed,
        evaluation_feed(data.held_out, collate, partial(sampler_for, config, processor), setting.place),
        identity | data.identity,
        rate_of=lambda name: getattr(config, f"{part_of(name)}_learning_rate", None),
        sample_answers=partial(_sample_answers, model, processor, data.held_out, config.sample_answers),
        merged=load_model,
    )


def _trainable(setting: Setting, model: Any, processor: PLMProcessor, source: str | None) -> Any:
    """The model with its frozen parts frozen, inside its adapter if it gets one."""
    config = setting.config
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and part_of(name) not in (config.freeze or ()))
    freeze_unused(model)
    if config.lora_rank:
        model = with_lora(setting, model, processor, source)
    for part in {"vision", "projector"} - trained_parts(model):
        if getattr(config, f"{part}_learning_rate") is not None:
            raise UsageError(
                f"{part}_learning_rate is set, but freeze or lora_rank keeps that part fixed. Leave it out."
            )
    return model


def conversation_loss(processor: PLMProcessor, model: Any, inputs: dict[str, Any], targets: dict[str, Any]) -> Sums:
    plm = plain_model(model)
    loss, predictions = labelled_loss(plm, plm.model(**with_normalized_pixels(inputs, processor))[0], targets)
    return Sums(loss, (predictions == targets["labels"]).sum())


def _sample_answers(model: Any, processor: PLMProcessor, held_out: Dataset | None, count: int) -> str:
    """What the model says to the first held-out rows, beside what it should."""
    lines = []
    for example in held_out.select(range(min(count, len(held_out)))) if held_out else ():
        inputs, prompts = last_prompts(processor, [example])
        for prompt in prompts:
            (answer,) = answer_batch(model, processor, inputs, _SAMPLE_ANSWER_TOKENS)
            lines.append(f"  {prompt.origin}: {quoted(answer)}, expected {quoted(prompt.answers[0])}")
    return "\n".join(lines)
