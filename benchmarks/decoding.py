"""Decoding after long prompts at PLM-1B's widths, with the prefill left out: every cache starts from random keys."""

import argparse
import inspect
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from measuring import median_seconds, print_setup, require_agreement
from shapes import true_size_config
from transformers import DynamicCache, LlamaForCausalLM

from hf_plm.generation.step import CompiledStep, decode_step
from hf_plm.models.attention import use_packed_attention
from hf_plm.models.kv_cache import Group, KVCache, LaneToken

ON_GPU = torch.cuda.is_available()
CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"

Prompt = list[torch.Tensor]  # for each layer, [keys and values, tokens, heads, channels]


def ours(model: LlamaForCausalLM, prompts: list[Prompt], compiles: bool = False) -> Iterator[list[int]]:
    prefills = [
        (dict(enumerate(one)), [Group(np.arange(one[0].shape[1]), {row: np.arange(0)})])
        for row, one in enumerate(prompts)
    ]
    cache, ids = KVCache(prefills), torch.zeros(len(prompts), dtype=torch.long, device=model.device)
    cache.open_lanes(len(prompts))
    for row in range(len(prompts)):
        cache.start_row(row, row)
    step = CompiledStep() if compiles else decode_step
    while True:
        with use_packed_attention(model):
            ids = model.lm_head(step(model.model, ids, *cache.step(list(map(LaneToken, range(len(ids))))))).argmax(-1)
        yield ids.tolist()


def one_at_a_time(model: LlamaForCausalLM, prompts: list[Prompt]) -> Iterator[list[int]]:
    return ([one for (one,) in step] for step in zip(*(ours(model, [prompt]) for prompt in prompts), strict=True))


def stock(model: LlamaForCausalLM, prompts: list[Prompt]) -> Iterator[list[int]]:
    """What `generate` does for a batch that is padded on the left."""
    lengths, cache = torch.tensor([one[0].shape[1] for one in prompts], device=model.device), DynamicCache()
    longest = int(lengths.max())
    for layer, own in enumerate(zip(*prompts, strict=True)):
        padded = [torch.nn.functional.pad(one, (0, 0, 0, 0, longest - one.shape[1], 0)).transpose(1, 2) for one in own]
        cache.update(*torch.stack(padded, 1), layer)
    ids = torch.zeros_like(lengths)
    for step in count():
        mask = torch.arange(longest + step + 1, device=model.device) >= longest - lengths[:, None]
        inputs = {"attention_mask": mask, "position_ids": lengths[:, None] + step, CACHE: cache}
        ids = model(ids[:, None], **inputs).logits[:, -1].argmax(-1)
        yield ids.tolist()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=float, default=1 if ON_GPU else 0.25, help="the share of layers and vocabulary")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--tiles", type=int, nargs=2, default=(23, 25), help="the fewest and the most in a prompt")
    parser.add_argument("--tokens", type=int, default=64 if ON_GPU else 7, help="that are timed")
    parser.add_argument("--compile", action="store_true", help="time that too")
    options = parser.parse_args()
    print_setup("transformers")
    config = true_size_config("1B", options.depth, round(128256 * options.depth)).text_config
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = LlamaForCausalLM(config).to(torch.bfloat16 if ON_GPU else torch.float32).eval()
        lengths = 50 + 256 * np.linspace(*options.tiles, options.rows).round().astype(int)
        shapes = [
            (config.num_hidden_layers, 2, length, config.num_key_value_heads, config.head_dim) for length in lengths
        ]
        prompts = [list(torch.randn(shape, dtype=model.dtype)) for shape in shapes]
    decoders = {"ours": ours(model, prompts)}
    decoders |= {"ours, compiled": ours(model, prompts, compiles=True)} if options.compile else {}
    decoders |= {"ours, one row at a time": one_at_a_time(model, prompts), "stock, as one batch": stock(model, prompts)}
    answers = [[next(decoder) for _ in range(2)] for decoder in decoders.values()]
    require_agreement(ON_GPU or all(one == answers[0] for one in answers), f"the tokens are {answers}")
    seconds = median_seconds({name: decoder.__next__ for name, decoder in decoders.items()}, options.tokens)
    print(f"A token for each of {options.rows} prompts of {lengths[0]:,} to {lengths[-1]:,}, depth {options.depth:g}")
    for name, own in seconds.items():
        print(f"  {name}: {1000 * own:.1f} ms, {own / seconds['ours']:.2f}× the time")


if __name__ == "__main__":
    main()
