"""Train with transformers' own `Trainer`, which needs only our collator.

python examples/stock_trainer.py hf-plm-demo/model hf-plm-demo/data/test.jsonl runs/stock    # after make demo
"""

import sys

from transformers import Trainer, TrainingArguments

from hf_plm import PLMCollator, PLMProcessor, load_model, prepare_dataset

source, data, output_dir = sys.argv[1:]
processor = PLMProcessor.from_pretrained(source)
trainer = Trainer(
    model=load_model(source),
    args=TrainingArguments(output_dir, max_steps=5, save_strategy="no"),
    data_collator=PLMCollator(processor),
    processing_class=processor,
    train_dataset=prepare_dataset(data, processor),
)
trainer.train()
trainer.save_model()
