# Meta's first stage: a new projector learns from captions, between a frozen Llama and a frozen Perception Encoder.
# hf-plm train --config examples/stage_1.yaml --data captions.jsonl --replication-factor 8
# At PLM-1B's size, it is estimated to fit cards of 24 GB.
# docs/meta.md lists where these stages differ from Meta's.
model: meta-llama/Llama-3.2-1B-Instruct
vision_model: timm/vit_pe_lang_large_patch14_448.fb  # Meta starts from PE-Core-L14-336, interpolated to 448.
output_dir: runs/stage_1
conversation_format: warmup
freeze: [vision, language]
tile_size: 448
tiling: vanilla
max_frames: 8
pooling_ratio: 1
max_length: 1280
overflow: shrink  # One unpooled frame is 1,024 tokens, so a video keeps only the frames that fit.
training_steps: 8000
micro_batch_size: 16
gradient_accumulation: 4  # 512 rows a step on 8 ranks
learning_rate: 1.0e-4
warmup_steps: 20
activation_checkpointing: true
