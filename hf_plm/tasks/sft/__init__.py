"""Supervised fine-tuning of a PLM on conversations."""

from dataclasses import replace
from functools import partial

import torch
from datasets import Dataset
from transformers import PerceptionLMForConditionalGeneration, PreTrainedModel

from hf_plm.batching.batch import PackedBatch
from hf_plm.errors import UsageError
from hf_plm.generation.answers import generate_answers, last_questions
from hf_plm.models.adapters import base_of, has_adapter, load_adapter, require_own_base
from hf_plm.models.attention import use_packed_attention
from hf_plm.models.pairing import check_pair, set_stop_tokens
from hf_plm.models.precision import DTYPES
from hf_plm.models.weights import weights_fingerprint
from hf_plm.processor import PLMProcessor
from hf_plm.tasks.base import TaskContext
from hf_plm.tasks.loading import load_plm, load_processor
from hf_plm.tasks.sft.adapter import continues_adapter, stored_base, tokens_to_train
from hf_plm.tasks.sft.data import ConversationCollator, ConversationData
from hf_plm.tasks.sft.memory import estimate as estimate
from hf_plm.tasks.sft.memory import largest_microbatch, plan_memory
from hf_plm.training.estimate import Hardware, MemoryModel, ModelShape
from hf_plm.training.lora import add_lora
from hf_plm.training.loss import next_token_loss
from hf_plm.training.memory import free_memory
from hf_plm.training.model_setup import freeze_parts, needs_tiles_always, part_of
from hf_plm.training.state import StateKey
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

    source = None if model is not None or config.vision_model else config.model  # where the weights are stored
    adapter = source if source and continues_adapter(context, source) else None
    if adapter:
        source = base_of(adapter)
    if model is None:
        model = load_plm(config, processor, seed=config.seed, dtype=_loading_dtype(context, source), source=source)
    base_fingerprint = model_fingerprint = weights_fingerprint(model)
    if config.packing:
        context.exit_stack.enter_context(use_packed_attention(model))
    freeze_parts(model, config.freeze or [])

    tokens = tokens_to_train(context, processor, adapter)
    workload = largest_microbatch(data.budget, processor.settings, data.sizes)
    hardware = Hardware(context.device.type, context.dtype, context.layout.world_size)
    memory = MemoryModel(ModelShape.of(model), config, workload, hardware, trains_tokens=bool(tokens))
    checkpointing = plan_memory(memory, free_memory(context.device), quiet=not context.is_main_process)

    trainable = model
    if adapter:
        require_own_base(model, adapter)
    if config.lora_rank:
        trainable = add_lora(model, config, stored_base(context, model, processor, source), tokens)
        if context.returns_model:
            context.exit_stack.callback(_merge, trainable, DTYPES[config.save_dtype])
    if adapter:
        load_adapter(trainable, adapter)
        model_fingerprint = weights_fingerprint(trainable)

    always_tiles = context.layout.is_sharded or needs_tiles_always(trainable, context.layout.world_size)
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
        base_fingerprint=base_fingerprint,
        checkpointing=checkpointing,
        learning_rate_for=lambda name: getattr(config, f"{part_of(name)}_learning_rate", None),
        sample_answers=partial(_sample_answers, model, processor, data.eval_rows, config.sample_answers),
    )


def _loading_dtype(context: TaskContext, source: str | None) -> torch.dtype | str:
    """As stored; but an adapter is merged as it loads, and must not be rounded if its layers will be float32."""
    config = context.config
    is_frozen = config.lora_rank or "language" in (config.freeze or ())
    if source and base_of(source) and (context.dtype == torch.float32 or not is_frozen):
        return torch.float32
    return "auto"


def _merge(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for parameter in model.parameters():  # Not `model.to`, which would round the rotary embeddings too.
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    model.merge_and_unload()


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
