# Meta's third stage: the same, with more tiles and frames.
# hf-plm train --config examples/stage_3.yaml --data conversations.jsonl --replication-factor 8
# At PLM-1B's size, it is estimated to fit cards of 24 GB.
model: runs/stage_2
output_dir: runs/stage_3
conversation_format: plm_sft
tiling: thumb+tile
max_tiles: 36
max_frames: 32
pooling_ratio: 2
max_length: 11520
training_steps: 21000
micro_batch_size: 2
gradient_accumulation: 64  # 1,024 rows a step on 8 ranks
learning_rate: 4.0e-5
warmup_steps: 120
final_rate_share: 0.01
max_grad_norm: 1.0
weight_decay: 0.01  # On matrices alone; Meta decays every parameter.
precision: bf16
activation_checkpointing: true
fsdp: true
