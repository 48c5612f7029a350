"""Telling one model's weights from another's."""

import torch
import xxhash

_VALUES_PER_TENSOR = 64


def weights_digest(model: torch.nn.Module) -> str:
    """A digest of the shapes and a sample of the values. Checkpoints and adapters store it, so it may not change.

    It leaves out what differs between machines and library versions: the tensors' names, their order and their last
    bits.
    """
    digests = []
    for tensor in model.parameters():
        flat = tensor.detach().flatten()
        sample = flat[:: max(len(flat) // _VALUES_PER_TENSOR, 1)].bfloat16().float().cpu()
        digests.append(xxhash.xxh3_64_digest(repr(tuple(tensor.shape)).encode() + sample.numpy().tobytes()))
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(digests)))
