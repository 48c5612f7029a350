# Fine-tune ViT-B/16 on Fashion-MNIST, as Debian's dataset-fashion-mnist installs it.
# Elsewhere, add: --data zalando-datasets/fashion_mnist
task: classification
model: google/vit-base-patch16-224
data: /usr/share/datasets/fashion-mnist
output_dir: runs/b16_fashion_mnist
image_size: 96
flip: false
micro_batch_size: 32
training_steps: 150
warmup_steps: 20
learning_rate: 2.0e-4
max_eval_rows: 2000
