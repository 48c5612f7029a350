"""Training a PLM on conversations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets

from hf_plm.config import BatchConfig
from hf_plm.conversation import IGNORE_INDEX, Media
from hf_plm.data.collate import PLMCollator
from hf_plm.data.feeds import Collate, Feed
from hf_plm.data.microbatch import Microbatch
from hf_plm.data.mixtures import Ingredient, ingredients, mixed_rows
from hf_plm.data.planning import Step
from hf_plm.data.reading.sources import require_present
from hf_plm.data.samplers import TokenBudgetSampler, example_columns
from hf_plm.data.splitting import columns_digest, held_out_rows, media_groups, split_rows
from hf_plm.data.streams import StreamFeed
from hf_plm.errors import UsageError, quoted
from hf_plm.models.attention import packed_attention_in
from hf_plm.models.generate import answer_batch, last_prompts
from hf_plm.models.load import check_pair, load_model
from hf_plm.processor import PLMProcessor
from hf_plm.processor.processor import Example
from hf_plm.processor.visuals import Visual, store_visuals
from hf_plm.recipes.lora import with_lora
from hf_plm.recipes.opening import open_examples, open_model, open_processor, read_options
from hf_plm.recipes.setting import Setting, batch_limits, evaluation_feed, noise_picture, weights_digest
from hf_plm.training.job import Job
from hf_plm.training.loss import Sums
from hf_plm.training.plm import (
    freeze_unused,
    labelled_loss,
    needs_tiles_always,
    part_of,
    plain_model,
    with_normalized_pixels,
)

_SAMPLE_ANSWER_TOKENS = 32
_CONTENT = ("input_ids", "labels", "pixel_values")


def build(setting: Setting, model: Any, processor: PLMProcessor | None) -> Job:
    config = setting.config
    mix = [] if config.is_trial else ingredients(config.data, config.datasets_yaml)
    for ingredient in mix + (
        ingredients(config.eval_data, config.datasets_yaml) if config.eval_data is not None else []
    ):
        require_present(ingredient.source)
    if hasattr(model, "peft_config"):
        raise UsageError("The model has a peft adapter. Give the plain model and set lora_rank, or use PLMTrainer.")
    source = config.model if model is None and not config.vision_model else None
    if processor is None:
        processor = open_processor(config)
        model = open_model(config, processor, config.seed)
    else:
        processor = replace(processor, **config.processor_settings())
        check_pair(model, processor)
    identity: dict[str, Any] = {
        "the model": weights_digest(model),
        **{f"the processor's {name}": value for name, value in processor.encoding_settings.items()},
    }
    if config.packing:
        setting.stack.enter_context(packed_attention_in(model))

    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and part_of(name) not in (config.freeze or ()))
    freeze_unused(model)
    trainable = with_lora(setting, model, processor, source) if config.lora_rank else model
    trained = {part_of(name) for name, parameter in trainable.named_parameters() if parameter.requires_grad}
    for part in ("vision", "projector"):
        if getattr(config, f"{part}_learning_rate") is not None and part not in trained:
            raise UsageError(
                f"{part}_learning_rate is set, but freeze or lora_rank keeps that part fixed. Leave it out."
            )
    collate = collate_for(
        config, processor, always_tiles=setting.is_sharded or needs_tiles_always(trainable, setting.place.ranks)
    )
    planner = partial(sampler_for, config, processor)

    held_out = None
    if config.is_trial:
        feed: Feed = setting.trial_feed(_worst_case(config, processor), collate)
    else:
        feed, held_out, identity["the data"] = _data(setting, mix, processor, collate)
        identity["the held-out data"] = columns_digest(held_out, *_CONTENT)
    return Job(
        trainable,
        processor,
        partial(conversation_loss, processor),
        feed,
        evaluation_feed(held_out, collate, planner, setting.place),
        identity,
        rate_of=lambda name: getattr(config, f"{part_of(name)}_learning_rate", None),
        sample_answers=partial(_sample_answers, model, processor, held_out, config.sample_answers),
        merged=load_model,
    )


def conversation_loss(processor: PLMProcessor, model: Any, inputs: dict[str, Any], targets: dict[str, Any]) -> Sums:
    plm = plain_model(model)
    loss, predictions = labelled_loss(plm, plm.model(**with_normalized_pixels(inputs, processor))[0], targets)
    return Sums(loss, (predictions == targets["labels"]).sum())


def collate_for(config: BatchConfig, processor: PLMProcessor, always_tiles: bool = False) -> Collate:
    return partial(_collate, PLMCollator(processor, config.packing), config.share_prefix, always_tiles)


def _collate(
    collator: PLMCollator, share_prefix: bool, always_tiles: bool, rows: list[Example], seed: int
) -> Microbatch:
    return collator.microbatch(rows, share_prefix, always_tiles)


def sampler_for(
    config: BatchConfig, processor: PLMProcessor, examples: Any, slots: int, seed: int, rows: np.ndarray | None = None
) -> TokenBudgetSampler:
    """A sampler over the examples, or over those at `rows`."""
    columns = example_columns(examples, config.share_prefix)
    if rows is not None:
        columns = {name: values[rows] for name, values in columns.items()}
    return TokenBudgetSampler(
        **columns,
        **batch_limits(config, processor.max_length),
        packing=config.packing,
        num_replicas=slots,
        seed=seed,
        max_batch_tiles=config.max_batch_tiles,
        max_group_size=config.max_group_size,
    )


def _data(
    setting: Setting, mix: list[Ingredient], processor: PLMProcessor, collate: Collate
) -> tuple[Feed, Dataset | None, Any]:
    """The training feed, the held-out examples, and what tells this training data from other."""
    config, place = setting.config, setting.place

    def prepared(sources: list[Ingredient], split: str | None) -> list[Dataset]:
        reading = replace(config, split=split)
        return [
            open_examples(reading, one, processor, setting.rejects, not setting.is_first_rank).examples
            for one in sources
        ]

    held_out = []
    if config.eval_data is not None or config.eval_split:
        held_out = prepared(
            mix if config.eval_data is None else ingredients(config.eval_data, config.datasets_yaml), config.eval_split
        )
    if config.streaming:
        if (config.max_tokens or processor.max_length) < processor.max_length:
            raise UsageError(
                f"A stream's rows are not known beforehand, so max_tokens, {config.max_tokens}, must hold any. "
                f"Raise it to {processor.max_length}, or lower max_length."
            )
        make_sampler = partial(sampler_for, config, processor)
        stream = StreamFeed(
            mix,
            read_options(config),
            processor,
            collate,
            make_sampler,
            place,
            config.stream_buffer,
            config.training_steps or 0,
        )
        identity = {"files": stream.description, "ranks": place.ranks, "num_workers": place.workers}
        return stream, setting.limited(concatenate_datasets(held_out) if held_out else None), identity

    sources = prepared(mix, config.split)
    if config.eval_share:
        masks = np.split(
            held_out_rows(media_groups(sources), config.eval_share, config.seed),
            np.cumsum([len(one) for one in sources[:-1]]),
        )
        sources, held_out = map(list, zip(*map(split_rows, sources, masks), strict=True))
    examples = concatenate_datasets(sources)
    plan: Callable[[int], Sequence[Step]] = sampler_for(config, processor, examples, place.slots, config.seed).steps
    weights = [one.weight or 0 for one in mix]
    if all(weights):
        if not all(map(len, sources)):
            raise UsageError("eval_share holds out the whole of one weighted source. Lower it, or give eval_data.")

        def plan(epoch: int) -> Sequence[Step]:
            rows = mixed_rows([len(one) for one in sources], weights, config.seed, epoch)
            steps = sampler_for(config, processor, examples, place.slots, config.seed, rows).steps(epoch)
            return [[rows[batch].tolist() for batch in step] for step in steps]

    feed = setting.training_feed(examples, collate, plan)
    return (
        feed,
        setting.limited(concatenate_datasets(held_out) if held_out else None),
        [columns_digest(examples, *_CONTENT), *weights],
    )


def _worst_case(config: BatchConfig, processor: PLMProcessor) -> list[Example]:
    """Random examples that fill a microbatch to its limits, with as many tiles as fit and loss on all their text."""
    limits = batch_limits(config, processor.max_length)
    tokens = limits["max_tokens"] or limits["max_rows"] * processor.max_length
    length = min(processor.max_length, tokens)
    lengths = [length] * (tokens // length) + ([tokens % length] if config.packing and tokens % length > 1 else [])
    random = np.random.default_rng(0)
    tiles_left = config.max_batch_tiles or tokens
    examples: list[Example] = []
    for length in lengths[: limits["max_rows"]]:
        tiles = min(max(length - 16, 0) // processor.tokens_per_tile, tiles_left)
        tiles_left -= tiles
        visuals = [Visual(Media("image", data=noise_picture(random)), (32, 32))] * tiles
        text = random.integers(processor.tokenizer.vocab_size, size=length - tiles * processor.tokens_per_tile).tolist()
        stored = {
            "origin": "random data",
            "stamp": processor.stamp,
            "prefix": 0,
            "prefix_length": 0,
            **store_visuals(visuals),
        }
        ids = [processor.tokenizer.image_token_id] * tiles + text
        examples.append({"input_ids": ids, "labels": [IGNORE_INDEX] * tiles + text, "pixel_values": stored})
    return examples


def _sample_answers(model: Any, processor: PLMProcessor, held_out: Dataset | None, count: int) -> str:
    """What the model says to the first held-out rows, beside what it should."""
    lines = []
    for example in held_out.select(range(min(count, len(held_out)))) if held_out else ():
        inputs, prompts = last_prompts(processor, [example])
        for prompt in prompts:
            (answer,) = answer_batch(model, processor, inputs, _SAMPLE_ANSWER_TOKENS)
            lines.append(f"  {prompt.origin}: {quoted(answer)}, expected {quoted(prompt.answers[0])}")
    return "\n".join(lines)
