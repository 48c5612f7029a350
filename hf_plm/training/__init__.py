"""One loop for every task, and a `Trainer` with the same batches and loss."""
