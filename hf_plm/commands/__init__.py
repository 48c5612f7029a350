"""One module for each command of `hf-plm`, whose `run` takes its config and returns the exit status."""
