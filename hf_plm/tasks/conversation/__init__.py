"""What the objectives of a PLM share: the data, the model, its memory, and the answers at each evaluation."""
