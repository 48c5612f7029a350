"""A stock `Trainer` with our collator, and `PLMTrainer` against it."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_plm import PLMCollator, PLMProcessor, PLMTrainer, UsageError, load_model


@pytest.mark.parametrize("packing", [False, True])
def test_a_stock_trainer_with_default_arguments_trains_and_evaluates(model, processor, examples, tmp_path, packing):
    rows = examples.select(range(8))
    expected = model(**PLMCollator(processor)(list(rows))).loss.item()
    trainer = Trainer(model, TrainingArguments(tmp_path), PLMCollator(processor, packing), examples, rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < expected


@pytest.mark.parametrize("options", [{}, {"packing": False}, {"share_prefix": True}])
def test_plm_trainer_takes_the_stock_trainers_step(plm_folder, processor, examples, tmp_path, options):
    common = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no"}
    stock = Trainer(
        load_model(plm_folder),
        TrainingArguments(tmp_path, per_device_train_batch_size=12, **common),
        PLMCollator(processor),
        examples,
    )
    ours = PLMTrainer(
        model=load_model(plm_folder),
        args=TrainingArguments(tmp_path, gradient_accumulation_steps=12, **common),
        processing_class=processor,
        train_dataset=examples,
        **options,
    )
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def test_evaluation_is_per_token_and_metrics_get_one_row_for_each_example(model, processor, examples, tmp_path):
    batch = PLMCollator(processor)(list(examples))
    output = model(**batch)
    trained = batch["labels"][:, 1:] != -100
    seen = []
    trainer = PLMTrainer(
        model=model,
        args=TrainingArguments(tmp_path),
        processing_class=processor,
        eval_dataset={"all": examples},
        share_prefix=True,
        compute_metrics=lambda prediction: seen.append(prediction) or {"rows": np.int64(len(prediction.label_ids))},
    )
    metrics = trainer.evaluate()
    assert (metrics["eval_all_loss"], metrics["eval_all_rows"]) == (pytest.approx(output.loss.item(), rel=1e-5), 12)
    kept = seen[0].label_ids != -100
    assert seen[0].label_ids[kept].tolist() == batch["labels"][:, 1:][trained].tolist()
    assert seen[0].predictions[kept].tolist() == output.logits[:, :-1].argmax(-1)[trained].tolist()
    assert np.array_equal(trainer.predict(examples).predictions, seen[0].predictions)


def test_every_row_is_seen_each_epoch_and_resuming_is_exact(plm_folder, processor, examples, tmp_path):
    class Count(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            epochs.append([])

    def trainer():
        model = load_model(plm_folder)
        model.model.register_forward_pre_hook(
            lambda _, args, kwargs: epochs[-1].append(kwargs["input_ids"].shape[1]), with_kwargs=True
        )
        args = TrainingArguments(
            tmp_path,
            num_train_epochs=4,
            save_steps=8,
            learning_rate=1e-3,
            dataloader_num_workers=1,
            activation_checkpointing=True,
        )
        return PLMTrainer(
            model=model,
            args=args,
            processing_class=processor,
            train_dataset=examples,
            max_tokens=570,
            callbacks=[Count],
        )

    epochs = []
    whole = trainer()
    whole.train()
    assert list(map(sum, epochs)) == [sum(examples["length"])] * 4
    assert epochs[0] != epochs[1]
    assert whole.model.model.vision_tower.timm_model.grad_checkpointing
    resumed = trainer()
    resumed.train(str(tmp_path / "checkpoint-8"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert PLMProcessor.from_pretrained(tmp_path / "checkpoint-8").settings == processor.settings


def test_a_peft_model_with_an_adapter_on_its_head(model, processor, examples, tmp_path):
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"]))
    PLMTrainer(
        model=adapted,
        args=TrainingArguments(tmp_path, max_steps=1, save_strategy="no"),
        processing_class=processor,
        train_dataset=examples,
    ).train()
    assert model.lm_head.lora_B["default"].weight.any()


def test_what_would_be_ignored_is_refused(model, processor, tmp_path):
    with pytest.raises(UsageError, match="label_smoothing_factor"):
        PLMTrainer(
            model=model, args=TrainingArguments(tmp_path, label_smoothing_factor=0.1), processing_class=processor
        )
    with pytest.raises(UsageError, match="Pass the PLMProcessor"):
        PLMTrainer(model=model, args=TrainingArguments(tmp_path), processing_class=processor.tokenizer)
