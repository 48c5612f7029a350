"""One step of `PLMTrainer` over all rows, with any number of ranks, and then an evaluation."""

import sys

from transformers import TrainingArguments

from hf_plm import PLMProcessor, PLMTrainer, load_model, prepare_dataset


def run(model_folder, data_file, output_dir):
    processor = PLMProcessor.from_pretrained(model_folder)
    examples = prepare_dataset(data_file, processor)
    args = TrainingArguments(
        str(output_dir),
        max_steps=1,
        gradient_accumulation_steps=99,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        ddp_find_unused_parameters=False,
        save_strategy="no",
    )
    trainer = PLMTrainer(
        model=load_model(model_folder),
        args=args,
        processing_class=processor,
        train_dataset=examples,
        eval_dataset=examples,
        max_tokens=400,
        compute_metrics=lambda prediction: {"rows": len(prediction.label_ids)},
    )
    trainer.train()
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    run(*sys.argv[1:])
