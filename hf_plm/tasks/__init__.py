"""One module for each task. Its `build(context, model, processor)` returns a `Task`, and `config.TASKS` names it."""
