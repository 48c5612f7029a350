"""Loading weights so that none is ever filled with noise in silence."""

from collections.abc import Iterable, Sequence
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import logging

from hf_plm.errors import UsageError


def load_whole(model_class: Any, source: str, spare: tuple[str, ...] | None = None, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, but a missing or misshapen tensor is an error, where it would be filled with noise.

    Extra tensors are an error too, unless `spare` is given: then they are allowed, and names that hold one of its
    words may be missing or of another shape.
    """
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its table of these tensors would come before our message.
    try:
        model, report = model_class.from_pretrained(
            source, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    finally:
        logging.set_verbosity(verbosity)

    def needed(name: str) -> bool:
        return not any(word in name for word in spare or ())

    if error := tensor_mismatch(
        source,
        missing=filter(needed, report["missing_keys"]),
        extra=report["unexpected_keys"] if spare is None else (),
        misshapen=[item for item in report["mismatched_keys"] if needed(item[0])],
    ):
        raise error
    return model


def tensor_mismatch(
    source: object,
    missing: Iterable[str],
    extra: Iterable[str],
    misshapen: Iterable[tuple[str, Sequence[int], Sequence[int]]],
) -> UsageError | None:
    """The error for tensors that are not the model's. `misshapen` holds name, found shape and expected shape."""
    shapes = [f"{name} is {list(found)}, not {list(expected)}" for name, found, expected in misshapen]
    groups = {"missing": sorted(missing), "extra": sorted(extra), "misshapen": sorted(shapes)}
    problems = [
        f"{len(names)} {kind} ({', '.join(names[:5])}{', …' * (len(names) > 5)})"
        for kind, names in groups.items()
        if names
    ]
    if not problems:
        return None
    return UsageError(
        f"The tensors in {source} do not fit its settings: {'; '.join(problems)}. Check that the files belong together."
    )
