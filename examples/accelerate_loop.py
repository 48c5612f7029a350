"""Train in a plain accelerate loop, with our sampler and collator, and a loss that is yours to change.

python examples/accelerate_loop.py hf-plm-demo/model hf-plm-demo/data/test.jsonl runs/loop    # after make demo
accelerate launch examples/accelerate_loop.py …                                               # on several GPUs
"""

import sys

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from hf_plm import PLMCollator, PLMProcessor, TokenBudgetSampler, load_model, prepare_dataset
from hf_plm.testing import get_random_microbatch, masked_token_loss

EPOCHS, MAX_TOKENS = 1, 2048


def loss_of(batch, forward_out):
    """The summed loss, and the number of its targets."""
    return masked_token_loss(batch, forward_out)


# Try the loss before any model is loaded: half of these 32 positions are targets.
loss_sum, targets = loss_of(**get_random_microbatch(2, 16, vocab_size=100, seed=0, mask_share=0.5))
assert loss_sum.isfinite() and targets == 16

source, data, output_dir = sys.argv[1:]
# A batch without images leaves the vision tower unused.
accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
processor = PLMProcessor.from_pretrained(source, max_length=MAX_TOKENS, overflow="shrink")
with accelerator.main_process_first():
    examples = prepare_dataset(data, processor)
ranks = accelerator.num_processes
sampler = TokenBudgetSampler(
    examples["length"], MAX_TOKENS, packing=True, num_replicas=ranks, rank=accelerator.process_index
)
# The sampler has divided the batches among the ranks, so the loader is not prepared.
loader = DataLoader(examples, batch_sampler=sampler, collate_fn=PLMCollator(processor, packing=True))
model = load_model(source).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for step, inputs in enumerate(loader, start=1):
        inputs = send_to_device(inputs, accelerator.device)
        labels = inputs.pop("labels")[:, 1:]  # Each position predicts the next token.
        logits = model(**inputs).logits[:, :-1].transpose(0, 1)
        loss_sum, targets = loss_of({"labels": labels, "loss_mask": labels >= 0}, {"token_logits": logits})
        # Every token weighs the same, whichever rank has it. Gradients are averaged over the ranks.
        targets = accelerator.reduce(targets, "sum").clamp(min=1)
        accelerator.backward(loss_sum * ranks / targets)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}: loss {accelerator.reduce(loss_sum.detach(), 'sum') / targets:.4f}")

if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output_dir)
    processor.save_pretrained(output_dir)
accelerator.end_training()
