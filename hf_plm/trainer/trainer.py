"""`PLMTrainer`: transformers' `Trainer`, with token budgets, packing and a loss that keeps no logits."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import DynamoBackend
from datasets import Dataset
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import (
    PREFIX_CHECKPOINT_DIR,
    EvalLoopOutput,
    PredictionOutput,
    TrainOutput,
    denumpify_detensorize,
    get_last_checkpoint,
)

from hf_plm.batching.batch import PackedBatch
from hf_plm.batching.budget import DEFAULT_ROWS, BatchBudget, ExampleSizes
from hf_plm.batching.collator import Packer, PLMCollator
from hf_plm.batching.loader import MicrobatchLoader
from hf_plm.batching.moving_boxes import require_boxes_to_follow
from hf_plm.errors import UsageError, require_at_least
from hf_plm.evaluation.evaluator import Evaluator
from hf_plm.finetuning.remembered import remembering, with_shared_system
from hf_plm.finetuning.survey import Survey, survey_rows
from hf_plm.log import get_logger
from hf_plm.media.transforms import Transform
from hf_plm.model_config import add_older_rotary_keys
from hf_plm.models.attention import use_packed_attention
from hf_plm.models.families import family_of, set_stop_tokens
from hf_plm.models.forward import hidden_states
from hf_plm.models.head import LossOutput, next_token_loss_and_predictions, token_logprobs
from hf_plm.models.placement import checkpoint_timm_towers, compile_blocks, freeze_parts, needs_tiles_always
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.ranks import ParallelLayout
from hf_plm.storage import JsonDict
from hf_plm.trainer.arguments import (
    check_arguments,
    generation_options,
    has_limits,
    require_same_limits,
    row_limit,
    write_limits,
)
from hf_plm.trainer.datasets import Inputs, StoredBatches, StreamedBatches, as_examples, as_inputs, trainer_loader
from hf_plm.trainer.evaluation import RowOutput, eval_prediction, generated_outputs, row_outputs

logger = get_logger(__name__)


class PLMTrainer(Trainer):
    """A `Trainer` with its own sampler, collator and loss, for prepared examples or raw rows in any kind of dataset.

    A microbatch holds at most `max_tokens` tokens, and at most `per_device_train_batch_size` rows
    (`per_device_eval_batch_size` in evaluation). If `max_tokens` is given, a batch size of 8, which is the default,
    sets no limit. Evaluation reports the loss and accuracy per labelled token, and `compute_metrics` gets predicted
    and true token ids: one row for each example, padded with −100. With `predict_with_generate`, those are the
    generated and the true last answer.

    Args:
        *args: The arguments of `Trainer`.
        max_tokens (`int`, *optional*): A microbatch's token budget; by default, the processor's `max_length`.
        max_rows (`int`, *optional*): The most rows in a microbatch, in place of both batch sizes.
        packing (`bool`, *optional*, defaults to `True`): Join a microbatch's rows without padding.
        max_batch_tiles (`int`, *optional*): The most tiles and frames in a microbatch.
        share_prefix (`bool`, *optional*, defaults to `False`): Compute an image once for all rows that ask about it.
        max_group_size (`int`, *optional*): The most rows that share one prefix.
        transform (`Callable`, *optional*): As in `PLMCollator`, for training rows alone.
        **kwargs:
            The arguments of `Trainer`. `processing_class` must be a `PLMProcessor`. A `PLMCollator` may be given as
            `data_collator`, for its `transform` and its options for raw rows.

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
    data_collator: Any
    processing_class: Any
    neftune_noise_alpha: float | None

    def __init__(
        self,
        *args: Any,
        max_tokens: int | None = None,
        packing: bool = True,
        max_batch_tiles: int | None = None,
        share_prefix: bool = False,
        max_group_size: int | None = None,
        transform: Transform | None = None,
        max_rows: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        collator = kwargs.get("data_collator", args[2] if len(args) > 2 else None)
        if collator is not None and (type(collator) is not PLMCollator or collator.for_generation):
            raise UsageError(
                "PLMTrainer makes its own batches, so data_collator can only be a plain PLMCollator without "
                "for_generation. Leave it out, or use Trainer."
            )
        if collator and self.processing_class is None:
            self.processing_class = self.callback_handler.processing_class = collator.processor
        processor = self.processing_class
        if not isinstance(processor, PLMProcessor) or (collator and collator.processor != processor):
            raise UsageError(
                f"processing_class is a {type(processor).__name__}. Pass the PLMProcessor that made the examples, "
                "which any collator must have too."
            )
        check_arguments(self)
        collator = collator or PLMCollator(processor)
        self.data_collator = replace(collator, packing=packing, transform=transform or collator.transform)
        self._budget = BatchBudget(
            max_tokens=max_tokens or processor.max_length,
            packing=packing,
            max_batch_tiles=max_batch_tiles,
            share_prefix=share_prefix,
            max_group_size=max_group_size,
        )
        require_at_least(1, max_rows=max_rows)
        has_arguments = kwargs.get("args", args[1] if len(args) > 1 else None) is not None
        self._max_rows = max_rows or (None if has_arguments or max_tokens else DEFAULT_ROWS)
        self._has_max_tokens = bool(max_tokens)
        self._resumes_without_limits = False
        self._generation_options: JsonDict = {}
        self._survey = Survey()  # of the training rows
        self._rows: Dataset | None = None  # those, if they are stored
        # Trainer's NEFTune would scale the noise by the length of a packed batch, not by each row's.
        self._noise_alpha, self.neftune_noise_alpha = self.neftune_noise_alpha, None
        if self.args.auto_find_batch_size:  # It shrinks this number until a step fits.
            self._train_batch_size = self._budget.max_tokens
        self.accelerator.state.dynamo_plugin.backend = DynamoBackend.NO  # Blocks are compiled, and not the whole.
        self._prepare_model(self.model)

    def call_model_init(self, trial: object = None) -> nn.Module:
        model = super().call_model_init(trial)
        if hasattr(self, "_budget"):  # Otherwise the constructor is yet to do it.
            self._prepare_model(model)
        return model

    def _prepare_model(self, model: nn.Module) -> None:
        family = family_of(model)
        family.require_inputs(self.processing_class.image_layout)
        set_stop_tokens(family.model, self.processing_class)
        freeze_parts(model, [])
        if self.args.activation_checkpointing:
            checkpoint_timm_towers(model)
        if self.args.torch_compile:
            compile_blocks(
                model, backend=self.args.torch_compile_backend or "inductor", mode=self.args.torch_compile_mode
            )

    def _attention(self) -> AbstractContextManager[None]:
        return use_packed_attention(family_of(self.model).model) if self._budget.packing else nullcontext()

    def _budget_for(self, batch_size: int) -> BatchBudget:
        # Not fixed in the constructor, because a search for hyperparameters changes the batch size.
        return replace(self._budget, max_rows=self._max_rows or row_limit(batch_size, self._has_max_tokens))

    @property
    def _train_budget(self) -> BatchBudget:
        return self._budget if self._resumes_without_limits else self._budget_for(self.args.per_device_train_batch_size)

    @property
    def _eval_budget(self) -> BatchBudget:
        return self._budget_for(self.args.per_device_eval_batch_size)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As in `Trainer`. A resumed run keeps the batches that it started with."""
        found = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resumes_without_limits = False
        if found and not self.args.ignore_data_skip:
            if has_limits(checkpoint := Path(found)):
                require_same_limits(self._train_budget, checkpoint, self.args.auto_find_batch_size)
            elif checkpoint.is_dir() and self._train_budget.max_rows:
                self._resumes_without_limits = True
                logger.warning("%s was trained with no limit on a batch's rows, so this run keeps to that.", found)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        # First, so that no whole checkpoint lacks the record, here or on the Hub.
        if self.args.should_save and not self._resumes_without_limits:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            write_limits(self._train_budget, Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial)

    def get_train_dataloader(self) -> MicrobatchLoader:
        args, dataset = self.args, self.train_dataset
        if isinstance(dataset, IterableDataset):
            self._shrink_budget(self.processing_class.max_length)
            self._survey = Survey(self.processing_class.image_layout.tiles_several, is_whole=False)
            place = args.world_size, args.process_index
            batches = StreamedBatches(dataset, self.data_collator, self._train_budget, *place, self._seed, self._survey)
            return trainer_loader(None, self._packer(self.data_collator), batches, args)
        examples = as_examples(dataset, self.data_collator)
        self._survey = survey_rows(examples, self.processing_class)
        self._rows = examples if isinstance(examples, Dataset) else None
        if transform := self.data_collator.transform:
            require_boxes_to_follow(transform, map(Example.from_row, examples), self.processing_class)
        self._shrink_budget(int(ExampleSizes.of(examples).lengths.max(initial=1)))
        loader = self._make_loader(examples, self.data_collator, self._train_budget)
        steps = math.ceil(len(loader) / args.gradient_accumulation_steps)
        epochs = args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs
        loader.batch_sampler.sampler.equalize(math.ceil(epochs))
        return loader

    def _shrink_budget(self, longest: int) -> None:
        """Follow `auto_find_batch_size`, down to the longest row."""
        if not self.args.auto_find_batch_size or self._train_batch_size == self._budget.max_tokens:
            return
        if (self._budget.max_tokens or 0) <= longest:
            raise UsageError(
                f"The longest row, of {longest:,} tokens, does not fit in memory by itself. Lower max_length or "
                "max_tiles, or set activation_checkpointing."
            )
        self._train_batch_size = max(self._train_batch_size or 0, longest)
        self._budget = replace(self._budget, max_tokens=self._train_batch_size)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> MicrobatchLoader:
        if isinstance(eval_dataset, str):
            return self.get_test_dataloader(self.eval_dataset[eval_dataset])
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> MicrobatchLoader:
        collator = replace(self.data_collator, transform=None)
        return self._make_loader(as_examples(test_dataset, collator), collator, self._eval_budget)

    @property
    def _seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _make_loader(self, examples: Any, collator: PLMCollator, budget: BatchBudget) -> MicrobatchLoader:
        sizes = ExampleSizes.of(examples)
        if self.args.auto_find_batch_size:  # A held-out row may be longer than any that the budget was fitted to.
            budget = replace(budget, max_tokens=max(budget.max_tokens or 0, int(sizes.lengths.max(initial=1))))
        sampler = budget.sampler(sizes, self.args.world_size, self._seed, self.args.process_index)
        return trainer_loader(examples, self._packer(collator), StoredBatches(sampler), self.args)

    def _packer(self, collator: PLMCollator) -> Packer:
        always_tiles = self.is_fsdp_enabled or needs_tiles_always(self.model, self.args.world_size)
        return Packer(
            collator.processor,
            collator.packing,
            always_tiles=always_tiles,
            transform=collator.transform,
            draws_once=self._budget.share_prefix,
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], torch.Tensor]:
        """A step's microbatches, and their targets on all ranks."""
        batches = list(islice(epoch_iterator, num_batches))
        count = torch.tensor(sum(inputs["batch"].num_targets for inputs in batches), device=device)
        return batches, self.accelerator.reduce(count, "sum")

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with self._attention():  # Activation checkpointing needs it in the backward pass too.
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, dict[str, torch.Tensor]]:
        batch = inputs["batch"].to(self.args.device)
        with self._attention(), self.accelerator.autocast(), embedding_noise(model, batch, self._noise_alpha):
            output, predictions = next_token_loss_and_predictions(model, batch)
        if num_items_in_batch is None:
            loss = output.loss_sum / max(output.count, 1)
        else:  # Gradients are averaged over ranks.
            loss = output.loss_sum * self.args.world_size / num_items_in_batch.clamp(min=1)
        return (loss, {"predictions": predictions}) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Inputs, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The summed loss, and the predicted and true ids of the batch's targets."""
        batch = inputs["batch"].to(self.args.device)
        with torch.no_grad(), self._attention(), self.accelerator.autocast():
            states = hidden_states(model, batch)[batch.target_positions]
            logprobs, predictions = token_logprobs(states, family_of(model).head, batch.target_ids)
        inputs["token_losses"] = -logprobs
        return -logprobs.sum(), predictions, inputs["labels"]

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **options: Any,
    ) -> dict[str, float]:
        """`options` are for `predict_with_generate`, as in `Seq2SeqTrainer`."""
        with self._generating_with(options):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test", **options: Any
    ) -> PredictionOutput:
        """`options` are for `predict_with_generate`, as in `Seq2SeqTrainer`."""
        with self._generating_with(options):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    @contextmanager
    def _generating_with(self, options: JsonDict) -> Iterator[None]:
        if options and not getattr(self.args, "predict_with_generate", False):
            raise UsageError(f"{next(iter(options))} needs predict_with_generate, of Seq2SeqTrainingArguments.")
        before, self._generation_options = self._generation_options, self._generation_options | options
        try:
            yield
        finally:
            self._generation_options = before

    def evaluation_loop(
        self,
        dataloader: MicrobatchLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        # The base class averages batch means and trims by batch size, which is wrong when batches differ in size.
        args, model = self.args, self.model_wrapped
        if not self.accelerator._models:  # As in the base class: there is no public way to ask if it is prepared.
            model = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        if not self.is_in_train and (args.bf16_full_eval or args.fp16_full_eval):
            model = model.to(args.device, torch.bfloat16 if args.bf16_full_eval else torch.float16)
        model.eval()
        if hasattr(self.optimizer, "eval"):  # A schedule-free one puts its averaged weights in.
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        loss_only = prediction_loss_only or args.prediction_loss_only
        keeps_rows = description == "Prediction" or (self.compute_metrics and not loss_only)
        rows: dict[int, RowOutput] = {}
        planned = iter(dataloader.batch_sampler)

        def loss_of(batch: PackedBatch) -> LossOutput:
            loss, predictions, labels = self.prediction_step(model, inputs := as_inputs(batch))
            if keeps_rows:
                rows.update(row_outputs(next(planned).rows, inputs, predictions, self.processing_class.image_token_id))
            self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)
            return LossOutput(loss, len(labels), {"accuracy": (predictions.cpu() == labels).sum()})

        metrics = Evaluator(self._layout).loss((inputs["batch"] for inputs in dataloader), loss_of).means
        predicted, true = None, None
        if keeps_rows:
            outputs = self._all_rows(rows, dataloader.dataset.rows)
            prediction = eval_prediction(outputs, args.include_for_metrics)
            predicted, true = prediction.predictions, prediction.label_ids
            if self.compute_metrics:
                metrics |= denumpify_detensorize(self.compute_metrics(prediction))
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(predicted, true, metrics, len(dataloader.dataset))

    @property
    def _layout(self) -> ParallelLayout:
        args = self.args
        return ParallelLayout(
            args.process_index, args.world_size, num_workers=args.dataloader_num_workers, seed=args.seed
        )

    def _all_rows(self, own: dict[int, RowOutput], examples: Any) -> list[RowOutput]:
        args, rows = self.args, dict(self._layout.gather(list(own.items())))
        if getattr(args, "predict_with_generate", False):
            options = generation_options(args, self._generation_options)
            with self.accelerator.autocast():
                generated = generated_outputs(
                    self.model, self.processing_class, examples, self._layout, self._eval_budget, options
                )
            rows = {index: rows[index]._replace(**fields) for index, fields in generated.items()}
        return [rows[index] for index in sorted(rows)]

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        # Not in `save_model`, which has uploaded the folder by the time that it returns.
        own, collator = self.processing_class, self.data_collator
        if self._survey.rows:
            with_system = with_shared_system(own, self._survey)
            self.processing_class = remembering(with_system, self._survey, self._rows, collator.prompt, collator.system)
        try:
            super()._save(output_dir, *args, **kwargs)
        finally:
            self.processing_class = own
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save and (folder / "config.json").exists():
            add_older_rotary_keys(folder)


def embedding_noise(model: nn.Module, batch: PackedBatch, alpha: float | None) -> AbstractContextManager[object]:
    """A prefix that rows share gets one draw, at the scale of the first of them."""
    if not alpha or not model.training:
        return nullcontext()
    tokens = batch.packing.lengths if batch.packing else batch.input_ids.shape[1]
    lengths = torch.from_numpy(np.repeat([len(sample.ids) for sample in batch.samples], tokens))
    lengths = lengths.view(*batch.input_ids.shape, 1).to(batch.input_ids.device)

    def add_noise(module: nn.Module, args: object, embeddings: torch.Tensor) -> torch.Tensor:
        scale = alpha / (lengths * embeddings.shape[-1]).sqrt()
        return embeddings + torch.empty_like(embeddings).uniform_(-1, 1) * scale.to(embeddings.dtype)

    return family_of(model).model.get_input_embeddings().register_forward_hook(add_noise)
