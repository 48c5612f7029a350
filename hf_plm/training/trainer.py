"""`PLMTrainer`: transformers' `Trainer`, with token budgets, packing and a loss that keeps no logits."""

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypedDict, cast

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer, TrainerControl
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, denumpify_detensorize

from hf_plm.batching.batch import PackedBatch
from hf_plm.batching.collate import PLMCollator
from hf_plm.batching.samplers import BatchBudget, TokenBudgetSampler
from hf_plm.batching.shared_memory import for_main_process
from hf_plm.conversation import IGNORE_INDEX
from hf_plm.errors import UsageError
from hf_plm.models.attention import use_packed_attention
from hf_plm.models.forward import unwrap_plm
from hf_plm.models.pairing import check_pair, set_stop_tokens
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Row
from hf_plm.training.loss import LossOutput, next_token_loss_and_predictions
from hf_plm.training.model_setup import checkpoint_timm_towers, freeze_parts, needs_tiles_always


class _Inputs(TypedDict, total=False):
    """`Trainer` wants a dictionary, and counts tokens by the usual keys."""

    batch: PackedBatch
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor


class PLMTrainer(Trainer):
    """A `Trainer` for the examples of `prepare_dataset`, with its own sampler, collator and loss.

    `per_device_train_batch_size` is not used. Evaluation reports the loss and accuracy per labelled token, and
    `compute_metrics` gets predicted and true token ids: one row for each example, padded with −100.

    Args:
        *args: The arguments of `Trainer`.
        max_tokens (`int`, *optional*): A microbatch's token budget; by default, the processor's `max_length`.
        packing (`bool`, *optional*, defaults to `True`): Join a microbatch's rows without padding.
        max_batch_tiles (`int`, *optional*): The most tiles and frames in a microbatch.
        share_prefix (`bool`, *optional*, defaults to `False`): Compute a picture once for all rows that ask about it.
        max_group_size (`int`, *optional*): The most rows that share one prefix.
        **kwargs: The arguments of `Trainer`. `processing_class` must be the `PLMProcessor` that made the examples.

    Example:

    ```python
    >>> from transformers import TrainingArguments

    >>> name = "facebook/Perception-LM-1B"
    >>> processor = PLMProcessor.from_pretrained(name)
    >>> trainer = PLMTrainer(
    ...     model=load_model(name),
    ...     args=TrainingArguments("runs/trainer"),
    ...     processing_class=processor,
    ...     train_dataset=prepare_dataset("train.jsonl", processor),
    ... )
    ```
    """

    loss_is_scaled_for_ga = True
    control: TrainerControl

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
        check_pair(unwrap_plm(self.model), processor)
        set_stop_tokens(unwrap_plm(self.model), processor)
        freeze_parts(self.model, [])
        if self.args.activation_checkpointing:
            checkpoint_timm_towers(self.model)
        self.data_collator = PLMCollator(processor, packing)
        self._budget = BatchBudget(
            max_tokens=max_tokens or processor.max_length,
            packing=packing,
            max_batch_tiles=max_batch_tiles,
            share_prefix=share_prefix,
            max_group_size=max_group_size,
        )

    def _attention(self) -> AbstractContextManager[None]:
        return use_packed_attention(unwrap_plm(self.model)) if self._budget.packing else nullcontext()

    def train(self, *args: object, **kwargs: object) -> TrainOutput:
        with self._attention():
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> "_Loader":
        args = self.args
        loader = self._make_loader(self.train_dataset)
        steps = math.ceil(len(loader) / args.gradient_accumulation_steps)
        loader.batch_sampler.equalize(
            math.ceil(args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs)
        )
        return loader

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> "_Loader":
        if isinstance(eval_dataset, str):
            return self._make_loader(self.eval_dataset[eval_dataset])
        return self._make_loader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Dataset) -> "_Loader":
        return self._make_loader(test_dataset)

    def _make_loader(self, examples: Dataset) -> "_Loader":
        # Not passed through accelerate, which would deal the batches among ranks a second time.
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        always_tiles = self.is_fsdp_enabled or needs_tiles_always(self.model, args.world_size)
        return _Loader(
            examples,
            batch_sampler=self._budget.sampler(examples, args.world_size, seed, args.process_index),
            collate_fn=partial(_collate, self.data_collator, self._budget.share_prefix, always_tiles),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # so that starting an epoch leaves the global random state alone
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[_Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[_Inputs], torch.Tensor]:
        """A step's microbatches, and their targets on all ranks."""
        batches = list(islice(epoch_iterator, num_batches))
        count = torch.tensor(sum(inputs["batch"].num_targets for inputs in batches), device=device)
        return batches, self.accelerator.reduce(count, "sum")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: _Inputs,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, dict[str, torch.Tensor]]:
        output, predictions = self._forward(model, inputs)
        if num_items_in_batch is None:
            loss = output.loss_sum / max(output.count, 1)
        else:  # Gradients are averaged over ranks.
            loss = output.loss_sum * self.args.world_size / num_items_in_batch.clamp(min=1)
        return (loss, {"predictions": predictions}) if return_outputs else loss

    def _forward(self, model: nn.Module, inputs: _Inputs) -> tuple[LossOutput, torch.Tensor]:
        with self.accelerator.autocast():
            return next_token_loss_and_predictions(model, inputs["batch"].to(self.args.device))

    def prediction_step(
        self, model: nn.Module, inputs: _Inputs, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The summed loss, and the predicted and true ids of the batch's targets."""
        with torch.no_grad():
            output, predictions = self._forward(model, inputs)
        return output.loss_sum, predictions, inputs["labels"]

    def evaluation_loop(
        self,
        dataloader: "_Loader",
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        # The base class averages batch means and trims by batch size, which is wrong when batches differ in size.
        model = self.model_wrapped
        if not self.accelerator._models:  # As in the base class: there is no public way to ask if it is prepared.
            model = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        model.eval()
        self.callback_handler.eval_dataloader = dataloader
        loss_only = prediction_loss_only or self.args.prediction_loss_only
        keeps_rows = description == "Prediction" or (self.compute_metrics and not loss_only)
        totals = torch.zeros(3, device=self.args.device)  # loss, correct, targets
        rows: list[tuple[int, torch.Tensor, torch.Tensor]] = []  # each example's index, predictions and labels
        with self._attention():
            for indices, inputs in zip(dataloader.batch_sampler, dataloader, strict=True):
                loss, predictions, labels = self.prediction_step(model, inputs)
                predictions = predictions.cpu()
                totals += torch.tensor([loss.item(), (predictions == labels).sum(), len(labels)], device=totals.device)
                for row, index in enumerate(indices if keeps_rows else ()):
                    own = inputs["batch"].target_rows == row
                    rows.append((index, predictions[own], labels[own]))
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        loss_sum, correct, count = self.accelerator.reduce(totals, "sum").tolist()
        metrics = {"loss": loss_sum / count, "accuracy": correct / count}
        predicted = true = None
        if keeps_rows:
            rows = sorted(gather_object(rows), key=lambda row: row[0])
            predicted = pad_sequence([predictions for _, predictions, _ in rows], True, IGNORE_INDEX).numpy()
            true = pad_sequence([labels for _, _, labels in rows], True, IGNORE_INDEX).numpy()
            if self.compute_metrics:
                metrics |= denumpify_detensorize(self.compute_metrics(EvalPrediction(predicted, true)))
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(predicted, true, metrics, len(cast(Sized, dataloader.dataset)))


class _Loader(DataLoader[Row]):
    batch_sampler: TokenBudgetSampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)


def _collate(collator: PLMCollator, share_prefix: bool, always_tiles: bool, rows: Sequence[Row]) -> _Inputs:
    batch = collator.pack(rows, share_prefix, always_tiles)
    if batch.errors:
        raise batch.errors[0]
    inputs = _Inputs(batch=batch, input_ids=batch.input_ids, labels=batch.target_ids)
    if batch.attention_mask is not None:
        inputs["attention_mask"] = batch.attention_mask
    return for_main_process(inputs)
