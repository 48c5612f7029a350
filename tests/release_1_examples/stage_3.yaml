# Meta's third stage: the same, with more tiles and frames.
# hf-plm train --config examples/stage_3.yaml --data conversations.jsonl --replication-factor 8
model: runs/stage_2
output_dir: runs/stage_3
conversation_format: plm_sft
tiling: thumb+tile
max_tiles: 36
max_frames: 32
pooling_ratio: 2
max_length: 11520
max_tokens: 23040
learning_rate: 4.0e-5
warmup_steps: 120
final_rate_share: 0.01
max_grad_norm: 1.0
weight_decay: 0.01
precision: bf16
activation_checkpointing: true
fsdp: true
