"""One module for each task, whose `build` wires a model, batches and a loss into a `Job`; and what they share."""
