"""Which tokens of a text or pair survive a length limit, by the rules of transformers' fast tokenizers."""

from hf_plm.errors import UsageError


def windows(lengths: list[int], room: int | None, strategy: str, side: str, stride: int) -> list[list[slice]]:
    """One slice per text for each output row. The first row is the truncated input; the rest overflow from it."""
    kept = lengths if room is None or sum(lengths) <= room else _shares(lengths, room, strategy)
    first, *second = (_slide(length, size, side, stride) for length, size in zip(lengths, kept, strict=True))
    if not second:
        return [[window] for window in first]
    (head, *overflow), other = first, second[0]
    return [
        [head, other[0]],
        *([window, partner] for window in overflow for partner in other),
        *([head, partner] for partner in other[1:]),
    ]


def _shares(lengths: list[int], room: int, strategy: str) -> list[int]:
    if room < 0:
        raise UsageError(f"max_length is {-room} short of holding the special tokens alone. Raise it.")
    if strategy == "longest_first":
        if len(lengths) == 1:
            return [room]
        shorter = min(*lengths, room // 2)
        return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
    target = 0 if strategy == "only_first" else 1
    excess = sum(lengths) - room
    if target >= len(lengths) or lengths[target] <= excess:
        raise UsageError(
            f"truncation={strategy!r} cannot remove {excess} tokens from texts of {lengths} tokens. "
            "Raise max_length, or use truncation=True."
        )
    return [length - excess if index == target else length for index, length in enumerate(lengths)]


def _slide(length: int, size: int, side: str, stride: int) -> list[slice]:
    if size >= length or size == 0:
        return [slice(0, size)]
    if stride >= size:
        raise UsageError(f"stride is {stride}, but only {size} tokens of the text fit. Lower stride.")
    starts = range(0, length - stride, size - stride)
    if side == "right":
        return [slice(start, start + size) for start in starts]
    return [slice(max(length - start - size, 0), length - start) for start in starts]
