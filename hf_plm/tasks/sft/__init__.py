"""Supervised fine-tuning of a PLM on conversations."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from datasets import Dataset
from transformers import PerceptionLMForConditionalGeneration, PreTrainedModel

from hf_plm.batching.batch import PackedBatch
from hf_plm.errors import UsageError
from hf_plm.generation.answers import generate_answers, last_questions
from hf_plm.models.adapters import has_adapter, save_base
from hf_plm.models.attention import use_packed_attention
from hf_plm.models.pairing import check_pair, set_stop_tokens
from hf_plm.models.weights import weights_fingerprint
from hf_plm.processor import PLMProcessor
from hf_plm.run_folder import BASE_FOLDER
from hf_plm.tasks.base import TaskContext
from hf_plm.tasks.loading import load_plm, load_processor
from hf_plm.tasks.sft.data import ConversationCollator, ConversationData
from hf_plm.training.checkpoint import StateKey
from hf_plm.training.loss import next_token_loss
from hf_plm.training.model_setup import add_lora, freeze_parts, needs_tiles_always, part_of
from hf_plm.training.task import SampleAnswer, Task

_SAMPLE_ANSWER_TOKENS = 32


def build(
    context: TaskContext, model: PerceptionLMForConditionalGeneration | None, processor: PLMProcessor | None
) -> Task[PackedBatch]:
    """The slowest work comes last: settings are checked, then the data, and then the weights are loaded."""
    config = context.config
    if has_adapter(model):
        raise UsageError("The model has a peft adapter. Give the plain model and set lora_rank, or use PLMTrainer.")
    if processor is None:
        processor = load_processor(config, for_weights=True)
    else:
        processor = replace(processor, **config.processor_settings())
        check_pair(model, processor)
        set_stop_tokens(model, processor)
    data = ConversationData(context, processor)

    stored_at = config.model if model is None and not config.vision_model else None
    if model is None:
        model = load_plm(config, processor, seed=config.seed)
    model_fingerprint = weights_fingerprint(model)
    if config.packing:
        context.exit_stack.enter_context(use_packed_attention(model))
    freeze_parts(model, config.freeze or [])
    trainable = _with_lora(context, model, processor, stored_at) if config.lora_rank else model

    always_tiles = context.is_sharded or needs_tiles_always(trainable, context.layout.world_size)
    collate = ConversationCollator(processor, data.budget, always_tiles)
    settings = {StateKey.PROCESSOR_PREFIX + name: value for name, value in processor.encoding_settings.items()}
    return Task(
        model=trainable,
        processor=processor,
        loss=next_token_loss,
        train_loader=data.train_loader(collate),
        eval_loader=context.eval_loader(data.eval_rows, collate, data.budget.sampler),
        pipeline_tag="image-text-to-text",
        model_fingerprint=model_fingerprint,
        data_fingerprints=settings | data.fingerprints,
        learning_rate_for=lambda name: getattr(config, f"{part_of(name)}_learning_rate", None),
        sample_answers=partial(_sample_answers, model, processor, data.eval_rows, config.sample_answers),
    )


def _with_lora(
    context: TaskContext, model: PerceptionLMForConditionalGeneration, processor: PLMProcessor, base: str | None
) -> PreTrainedModel:
    """An adapter must name its base, so a model that has no folder or Hub name to give as `base` is saved."""
    if base and not (Path(base) / "adapter_config.json").exists():
        base = str(Path(base).resolve()) if Path(base).exists() else base
    elif context.output_dir:
        base, folder = f"../{BASE_FOLDER}", context.output_dir / BASE_FOLDER
        if context.is_main_process and not (context.is_resumed and folder.exists()):
            save_base(model, processor, folder)
    adapted = add_lora(model, context.config, base)
    if context.returns_model:
        context.exit_stack.callback(lambda: adapted.float().merge_and_unload())
    return adapted


def _sample_answers(
    model: PerceptionLMForConditionalGeneration, processor: PLMProcessor, rows: Dataset | None, count: int
) -> list[SampleAnswer]:
    """What the model says to the first held-out rows, beside what it should."""
    if rows is None:
        return []
    samples = []
    for question in last_questions(processor, list(rows.take(min(count, len(rows))))):
        (answer,) = generate_answers(model, processor, [question.prompt], _SAMPLE_ANSWER_TOKENS)
        samples.append(SampleAnswer(question.origin, answer, question.answers[0]))
    return samples
