# Meta's second stage: everything trains on conversations. The pooling has no weights, so it may change here.
# hf-plm train --config examples/stage_2.yaml --data conversations.jsonl --replication-factor 8
model: runs/stage_1
output_dir: runs/stage_2
conversation_format: plm_sft
tiling: thumb+tile
max_tiles: 16
max_frames: 16
pooling_ratio: 2
max_length: 6144
overflow: cut
max_tokens: 24576
learning_rate: 4.0e-5
warmup_steps: 120
activation_checkpointing: true
fsdp: true
