# Meta's first stage: a new projector learns from captions, between a frozen Llama and a frozen Perception Encoder.
# hf-plm train --config examples/stage_1.yaml --data captions.jsonl
model: meta-llama/Llama-3.2-1B-Instruct
vision_model: timm/vit_pe_lang_large_patch14_448.fb
output_dir: runs/stage_1
conversation_format: warmup
freeze: [vision, language]
tile_size: 448
tiling: vanilla
max_frames: 8
pooling_ratio: 1
max_length: 1280
overflow: shrink  # One unpooled frame is 1,024 tokens, so a video keeps only the frames that fit.
max_tokens: 20480
learning_rate: 1.0e-4
warmup_steps: 120
