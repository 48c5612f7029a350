"""A batch's tiles to the vision tower's output, [tiles, patches, channels], which the projector takes."""

import json

import torch
import xxhash
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PerceptionLMForConditionalGeneration

from hf_plm.batching.batch import PackedBatch
from hf_plm.batching.feature_cache import FeatureCache
from hf_plm.data.cache import cache_key
from hf_plm.media.images import normalize
from hf_plm.processor import PLMProcessor

_PIXELS_AT_ONCE = 448**2  # on a CPU, where the activations of more would not stay in its cache
_NO_EFFECT = ("_name_or_path", "architectures", "dtype", "transformers_version")  # in a tower's config


def tile_features(plm: PerceptionLMForConditionalGeneration, batch: PackedBatch) -> torch.Tensor:
    """Those of all the batch's distinct tiles. The tower runs only on tiles whose features are not known."""
    if batch.feature_cache and batch.tile_digests:
        new = batch.feature_cache.features(batch.tile_digests, lambda rows: run_tower(plm, batch, batch.tiles[rows]))
    else:
        new = run_tower(plm, batch, batch.tiles)
    if batch.features is None:
        return new
    if not len(new):
        return batch.features
    sources = iter(new), iter(batch.features)
    return torch.stack([next(sources[is_cached]) for is_cached in batch.is_cached])


def run_tower(plm: PerceptionLMForConditionalGeneration, batch: PackedBatch, tiles: torch.Tensor) -> torch.Tensor:
    tower = plm.model.vision_tower

    def run(some: torch.Tensor) -> torch.Tensor:
        states = tower(normalize(some, batch.image_mean, batch.image_std)).last_hidden_state
        return states[:, 1:] if plm.config.vision_use_cls_token else states

    if any(isinstance(module, FSDPModule) for module in tower.modules()):  # Every rank must run it, and just once.
        return run(tiles) if len(tiles) else run(tiles.new_zeros(1, *tiles.shape[1:]))[:0]
    if not len(tiles):
        return torch.empty(0, device=tiles.device)
    if not tiles.is_cpu or (torch.is_grad_enabled() and not is_frozen(tower)) or has_dropout(tower):
        return run(tiles)
    # A tile's last bits may depend on what it is run with, and those in the cache must not.
    at_once = 1 if batch.feature_cache else tiles_at_once(tiles.shape[-1])
    return torch.cat([run(some) for some in tiles.split(at_once)])


def tiles_at_once(tile_size: int) -> int:
    """How many a frozen tower takes on a CPU."""
    return max(_PIXELS_AT_ONCE // tile_size**2, 1)


def is_frozen(tower: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in tower.parameters())


def has_dropout(tower: nn.Module) -> bool:
    return tower.training and any(
        module.training and (module.p if isinstance(module, nn.Dropout) else getattr(module, "drop_prob", 0))
        for module in tower.modules()
    )


def open_feature_cache(
    plm: PerceptionLMForConditionalGeneration,
    processor: PLMProcessor,
    device: torch.device,
    dtype: torch.dtype,
    limit: int,
) -> FeatureCache:
    """For the tower as it is now, run on that device under autocast to `dtype`. Every one of its weights counts."""
    weights = xxhash.xxh3_128()
    for name, parameter in plm.model.vision_tower.named_parameters():
        weights.update(name.encode())
        weights.update(parameter.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
    shape = {name: value for name, value in plm.config.vision_config.to_dict().items() if name not in _NO_EFFECT}
    pixels = (processor.tile_size, processor.image_mean, processor.image_std)
    key = cache_key(
        weights.hexdigest(),
        json.dumps(shape, sort_keys=True, default=str),
        plm.config.vision_use_cls_token,
        pixels,
        device.type,
        dtype,
    )
    return FeatureCache.open(key, dtype, limit)
