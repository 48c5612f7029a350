"""Dictionaries of the form `{modality: {name: tensor}}`. Each function keeps only the modalities in `domains`."""

from collections.abc import Callable, Collection, Mapping

import torch

Modalities = dict[str, dict[str, torch.Tensor]]
_Given = Mapping[str, Mapping[str, torch.Tensor]]


def _each(mod_dict: _Given, domains: Collection[str], change: Callable[[torch.Tensor], torch.Tensor]) -> Modalities:
    wanted = {domains} if isinstance(domains, str) else set(domains)
    return {
        modality: {name: change(tensor) for name, tensor in tensors.items()}
        for modality, tensors in mod_dict.items()
        if modality in wanted
    }


def sample_to_batch(mod_dict: _Given, device: torch.device | str, domains: Collection[str]) -> Modalities:
    """Add a batch axis to each tensor, and move it to a device.

    Args:
        mod_dict (`dict`): Tensors, as `{modality: {name: tensor}}`.
        device (`torch.device` or `str`): Where to move them.
        domains (`Collection[str]`): The modalities to keep.

    Returns:
        `dict`: The kept modalities, in the same form.
    """
    return _each(mod_dict, domains, lambda tensor: tensor.unsqueeze(0).to(device))


def batch_to_device(mod_dict: _Given, device: torch.device | str, domains: Collection[str]) -> Modalities:
    """Move each tensor to a device, without blocking.

    Args:
        mod_dict (`dict`): Tensors, as `{modality: {name: tensor}}`.
        device (`torch.device` or `str`): Where to move them.
        domains (`Collection[str]`): The modalities to keep.

    Returns:
        `dict`: The kept modalities, in the same form.
    """
    # A copy to the CPU must block, or the tensor could be read before it has arrived.
    return _each(mod_dict, domains, lambda tensor: tensor.to(device, non_blocking=torch.device(device).type != "cpu"))


def unbatch(tensor: torch.Tensor) -> torch.Tensor:
    """Detach a tensor, drop its batch axis, and move it to the CPU.

    Args:
        tensor (`torch.Tensor`): A batch of size 1.

    Returns:
        `torch.Tensor`
    """
    return tensor.detach().squeeze(0).cpu()


def batch_to_sample(mod_dict: _Given, domains: Collection[str]) -> Modalities:
    """Apply `unbatch` to each tensor.

    Args:
        mod_dict (`dict`): Tensors, as `{modality: {name: tensor}}`.
        domains (`Collection[str]`): The modalities to keep.

    Returns:
        `dict`: The kept modalities, in the same form.
    """
    return _each(mod_dict, domains, unbatch)
