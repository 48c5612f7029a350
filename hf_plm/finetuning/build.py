"""The task `conversation`: a vision-language model, its processor and its data, made ready for any objective."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_plm.batching.collator import Packer
from hf_plm.batching.moving_boxes import require_boxes_to_follow
from hf_plm.core.conversation import RowKind
from hf_plm.errors import UsageError
from hf_plm.evaluation.scorers import load_scorers, require_columns
from hf_plm.finetuning.adapter import (
    adapter_to_continue,
    as_it_began,
    store_base,
    tokens_to_train,
)
from hf_plm.finetuning.data import ConversationData
from hf_plm.finetuning.features import open_feature_caches, require_fixed_features
from hf_plm.finetuning.fitting import largest_microbatch, plan_memory
from hf_plm.finetuning.handover import hand_over
from hf_plm.finetuning.preflight import first_examples, require_last_questions
from hf_plm.finetuning.scoring import HeldOutAnswers, require_usable_rewards, trainer_state
from hf_plm.finetuning.usage import usage_notes
from hf_plm.log import say
from hf_plm.models.adapters import has_adapter, read_adapter_config
from hf_plm.models.attention import supports_packed_attention, use_packed_attention
from hf_plm.models.configured import base_to_load, load_configured, load_processor
from hf_plm.models.devices import free_memory
from hf_plm.models.families import family_of, set_stop_tokens
from hf_plm.models.lora import add_lora
from hf_plm.models.memory import Hardware, MemoryModel, ModelShape
from hf_plm.models.placement import Checkpointing, freeze_parts, needs_tiles_always
from hf_plm.models.quantization import require_to_survive_4_bits
from hf_plm.models.weights import weights_fingerprint
from hf_plm.objectives.base import RunContext, without_dropout
from hf_plm.objectives.registry import objective_named
from hf_plm.processor import PLMProcessor
from hf_plm.runs.state import StateKey
from hf_plm.storage import JsonDict
from hf_plm.training.checkpoint import load_adapter
from hf_plm.training.context import TaskContext
from hf_plm.training.task import HeldOut, Task, Usage


def build_conversation_task(
    context: TaskContext, model: PreTrainedModel | None, processor: PLMProcessor | None
) -> Task[Any]:
    """The slowest work comes last: settings are checked, then the data, and then the weights are loaded."""
    config, objective = context.config, objective_named(context.config.objective)
    if has_adapter(model):
        raise UsageError("The model has a peft adapter. Give the plain model and set lora_rank, or use PLMTrainer.")
    if config.feature_cache_limit:
        require_fixed_features(context, model)
    rewards = load_scorers(config.rewards or (), config.strip_full_stop)
    metrics = load_scorers(config.metrics or (), config.strip_full_stop)
    if model is None or processor is None:
        processor = load_processor(as_it_began(context), for_weights=True)
    else:
        processor = processor.with_settings(config.processor_settings())
        family_of(model).require_inputs(processor.image_layout)
        set_stop_tokens(model, processor)
    if processor.overflow == "refuse" and not config.overflow and (overflow := context.conventions.default_overflow):
        processor = processor.with_settings({"overflow": overflow})

    data = ConversationData(context, processor, [name for scorer in (*rewards, *metrics) for name in scorer.columns])
    for scorers, rows in ((rewards, data.rows), (metrics, data.eval_rows)):
        if rows is not None:
            require_columns(scorers, rows)
    require_usable_rewards(rewards, data.rows or data.stream, processor)
    if metrics and data.eval_rows is not None and config.on_error != "skip":
        require_last_questions(data.eval_rows)
    if context.transform:
        require_boxes_to_follow(context.transform, first_examples(data, processor), processor)

    model, fingerprint, adapter_record, checkpointing, cache_bytes = _prepare_model(context, model, processor, data)
    say(f"A microbatch has at most {data.budget}.")
    if not objective.keeps_dropout:
        context.exit_stack.enter_context(without_dropout(model))
    always_tiles = context.layout.is_sharded or needs_tiles_always(model, context.layout.world_size)
    caches = open_feature_caches(context, model, processor, data)
    eval_packer = Packer(processor, config.packing, always_tiles=always_tiles, feature_cache=caches.held_out)
    packer = replace(
        eval_packer, transform=context.transform, draws_once=config.share_prefix, feature_cache=caches.training
    )
    saved_processor, survey, eval_rows = hand_over(context, processor, data)
    train_loader = data.train_loader(partial(objective.collate, packer))
    run = RunContext(
        model=model,
        packer=packer,
        device=context.device,
        rewards=rewards,
        cache_bytes=cache_bytes,
        compiles_decoding=config.compile and not context.layout.is_sharded,
        repeats_rows=not (context.transform or config.streaming),
        trainer_state=partial(trainer_state, context, train_loader),
        first_origin=context.ledger.first_origin,
    )
    held_out = context.held_out(eval_rows, partial(objective.collate, eval_packer), data.budget.sampler)
    if held_out:
        classes = saved_processor.task_defaults.classes
        answers = HeldOutAnswers(
            config, context.layout, run, eval_rows, metrics, objective.metric_labels, classes, caches.held_out
        )
        has_loss = objective.rows is not RowKind.PROMPTS
        held_out = HeldOut(held_out.num_rows, held_out.loader if has_loss else None, answers)
    settings = {StateKey.PROCESSOR_PREFIX + name: value for name, value in processor.encoding_settings.items()}
    return Task(
        model=model,
        processor=saved_processor,
        objective=objective(data.config, run),
        train_loader=train_loader,
        held_out=held_out,
        fingerprints={StateKey.MODEL: fingerprint, **settings, **data.fingerprints},
        usage=Usage("image-text-to-text", partial(usage_notes, saved_processor, survey)),
        adapter_record=adapter_record,
        checkpointing=checkpointing,
    )


class _PreparedModel(NamedTuple):
    model: PreTrainedModel  # inside peft's wrapper, with LoRA
    fingerprint: str
    adapter_record: JsonDict
    checkpointing: Checkpointing
    cache_bytes: int


def _prepare_model(
    context: TaskContext, model: PreTrainedModel | None, processor: PLMProcessor, data: ConversationData
) -> _PreparedModel:
    config, objective = as_it_began(context), objective_named(context.config.objective)
    source = None if model is not None or config.vision_model else config.model
    adapter = adapter_to_continue(context, source) if source else None
    base = base_to_load(adapter, config.load_in_4bit) if adapter else None
    if model is None:
        model = load_configured(config, processor, seed=config.seed, base=base)
    if config.load_in_4bit and not context.opening.checkpoint:
        require_to_survive_4_bits(model, source or "The model")
    if base:  # From here on, it is where the weights are stored as they are now.
        source = None if base.rounding else base.source
    elif source and read_adapter_config(source):
        source = None
    fingerprint, adapter_record = weights_fingerprint(model), dict[str, object]()
    if objective.rows is not RowKind.ANSWERS and not supports_packed_attention(model):
        raise UsageError(
            f"{config.objective} shares a prompt among answers, which this language model's attention cannot. "
            "Use sft, or a model built like Llama."
        )
    if config.packing:
        context.exit_stack.enter_context(use_packed_attention(model))
    freeze_parts(model, config.freeze or [])

    tokens = tokens_to_train(context, processor, adapter)
    workload = largest_microbatch(data.budget, processor.settings, data.sizes)
    hardware = Hardware(context.device.type, context.dtype, context.layout.world_size)
    shape = ModelShape.of(family_of(model))
    memory = MemoryModel(shape, data.config, workload, hardware, objective.has_reference(config), bool(tokens))
    checkpointing = plan_memory(memory, free_memory(context.device))

    if config.lora_rank:
        name, adapter_record = store_base(context, model, processor.vouching(), source)
        model = add_lora(model, config, name, tokens)
        if context.lent:
            context.lent.wrapped = model
    if adapter:
        load_adapter(model, adapter)
        fingerprint = weights_fingerprint(model)
    return _PreparedModel(model, fingerprint, adapter_record, checkpointing, memory.room_for_cache(checkpointing))
