"""`PLMTrainer`: transformers' `Trainer`, with token budgets, packing and the lean loss."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_plm.batching.collate import PLMCollator
from hf_plm.batching.samplers import TokenBudgetSampler, example_columns
from hf_plm.conversation import IGNORE_INDEX
from hf_plm.errors import UsageError
from hf_plm.models.attention import packed_attention_in
from hf_plm.models.pairing import check_pair, set_stops
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.training.memory import recompute_in_timm_towers
from hf_plm.training.model_setup import (
    freeze_unused,
    labelled_loss,
    needs_tiles_always,
    plain_model,
    with_normalized_pixels,
)


class PLMTrainer(Trainer):
    """A `Trainer` for the examples of `prepare_dataset`, which makes its own sampler and collator.

    `processing_class` is a `PLMProcessor`. A batch holds up to `max_tokens`, by default the processor's `max_length`,
    and `per_device_train_batch_size` is not used. Evaluation reports the loss and accuracy per labelled token;
    `compute_metrics` gets predicted and true token ids, one row for each example, padded with −100.
    """

    loss_is_scaled_for_ga = True
    control: Any

    def __init__(
        self,
        *args: Any,
        max_tokens: int | None = None,
        packing: bool = True,
        max_batch_tiles: int | None = None,
        share_prefix: bool = False,
        max_group_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        processor = self.processing_class
        if not isinstance(processor, PLMProcessor):
            raise UsageError(
                f"processing_class is a {type(processor).__name__}. Pass the PLMProcessor that made the examples."
            )
        if self.args.n_gpu > 1:
            raise UsageError(
                "One process sees several GPUs. Start it with accelerate launch, or set CUDA_VISIBLE_DEVICES to one."
            )
        unsupported = {
            "data_collator": kwargs.get("data_collator"),
            "compute_loss_func": self.compute_loss_func,
            "preprocess_logits_for_metrics": self.preprocess_logits_for_metrics,
            "label_smoothing_factor": self.args.label_smoothing_factor,
            "batch_eval_metrics": self.args.batch_eval_metrics,
        }
        if given := [name for name, value in unsupported.items() if value]:
            raise UsageError(
                f"PLMTrainer makes its own batches and keeps no logits, so it cannot use {given[0]}. Leave it out, "
                "or use Trainer with PLMCollator."
            )
        check_pair(plain_model(self.model), processor)
        set_stops(plain_model(self.model), processor)
        freeze_unused(self.model)
        if self.args.activation_checkpointing:
            recompute_in_timm_towers(self.model)
        self.data_collator = PLMCollator(processor, packing)
        self._share_prefix = share_prefix
        self._budget: dict[str, Any] = {
            "max_tokens": max_tokens or processor.max_length,
            "packing": packing,
            "max_batch_tiles": max_batch_tiles,
            "max_group_size": max_group_size,
        }

    def _attention(self) -> AbstractContextManager[None]:
        return packed_attention_in(plain_model(self.model)) if self.data_collator.packing else nullcontext()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._attention():
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        args = self.args
        loader = self._loader(self.train_dataset)
        sampler = loader.batch_sampler
        steps = math.ceil(len(sampler) / args.gradient_accumulation_steps)
        sampler.equalize(math.ceil(args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs))
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if isinstance(eval_dataset, str):
            return self._loader(self.eval_dataset[eval_dataset])
        return self._loader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self._loader(test_dataset)

    def _loader(self, examples: Any) -> Any:
        # Not passed through accelerate, which would deal the batches among ranks a second time.
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        place = {"num_replicas": args.world_size, "rank": args.process_index, "seed": seed}
        sampler = TokenBudgetSampler(**example_columns(examples, self._share_prefix), **self._budget, **place)
        always_tiles = self.is_fsdp_enabled or needs_tiles_always(self.model, args.world_size)
        return _Loader(
            examples,
            batch_sampler=sampler,
            collate_fn=partial(_collate, self.data_collator, self._share_prefix, always_tiles),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # so that starting an epoch leaves the global random state alone
        )

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> torch.Tensor:
        count = torch.tensor(sum(len(batch["labels"]) for batch in batch_samples), device=device)
        return self.accelerator.reduce(count, "sum")

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, predictions = self._summed_loss(model, inputs)
        if num_items_in_batch is None:
            loss = loss / max(len(predictions), 1)
        else:  # Gradients are averaged over ranks.
            loss = loss * self.args.world_size / num_items_in_batch.clamp(min=1)
        return (loss, {"predictions": predictions}) if return_outputs else loss

    def _summed_loss(self, model: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = {name: value for name, value in batch.items() if name not in ("positions", "labels", "rows")}
        plm = plain_model(self.model)
        states: list[torch.Tensor] = []
        # The call has to pass through the distributed wrapper, and the model returns only logits; so it is asked for
        # none of them, and the states are picked up on the way.
        with plm.get_decoder().register_forward_hook(lambda _, __, output: states.append(output[0])):
            model(**with_normalized_pixels(inputs, self.processing_class), logits_to_keep=batch["positions"][:0])
        with self.accelerator.autocast():
            return labelled_loss(plm, states[0], batch)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return *self._summed_loss(model, self._prepare_inputs(inputs)), inputs["labels"]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        # The base class averages batch means and trims by batch size, which is wrong when batches differ in size.
        model = (
            self.model_wrapped
            if self.accelerator._models
            else self.accelerator.prepare_model(self.model, evaluation_mode=True)
        )
        model.eval()
        self.callback_handler.eval_dataloader = dataloader
        keeps_rows = description == "Prediction" or (
            self.compute_metrics and not (prediction_loss_only or self.args.prediction_loss_only)
        )
        totals = torch.zeros(3, device=self.args.device)  # loss, correct, targets
        rows: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        with self._attention():
            for indices, batch in zip(dataloader.batch_sampler, dataloader, strict=True):
                loss, predictions, labels = self.prediction_step(model, batch)
                predictions = predictions.cpu()
                totals += torch.tensor([loss.item(), (predictions == labels).sum(), len(labels)], device=totals.device)
                if keeps_rows:
                    masks = ((index, batch["rows"] == place) for place, index in enumerate(indices))
                    rows += [(index, predictions[mask], labels[mask]) for index, mask in masks]
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        loss, correct, count = self.accelerator.reduce(totals, "sum").tolist()
        metrics = {"loss": loss / count, "accuracy": correct / count}
        predicted = true = None
        if keeps_rows:
            _, *columns = zip(*sorted(gather_object(rows), key=lambda row: row[0]), strict=True)
            predicted, true = (
                torch.nn.utils.rnn.pad_sequence(list(column), True, IGNORE_INDEX).numpy() for column in columns
            )
            if self.compute_metrics:
                metrics |= denumpify_detensorize(self.compute_metrics(EvalPrediction(predicted, true)))
        named = {
            f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}": value
            for name, value in metrics.items()
        }
        return EvalLoopOutput(predicted, true, named, len(dataloader.dataset))


class _Loader(DataLoader[Any]):
    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)  # type: ignore[union-attr]


def _collate(
    collator: PLMCollator, share_prefix: bool, always_tiles: bool, examples: Sequence[Example]
) -> dict[str, Any]:
    microbatch = collator.microbatch(examples, share_prefix, always_tiles)
    if microbatch.errors:
        raise microbatch.errors[0]
    return microbatch.inputs | microbatch.targets
