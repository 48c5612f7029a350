"""Examples to batches: which rows travel together, and loading them."""
