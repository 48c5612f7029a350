"""What a GPU would hold and move, counted without one: on tensors that have no values, or by the compiler."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from material import llama3_tokenizer
from torch._inductor import config as inductor
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PerceptionLMConfig, PerceptionLMForConditionalGeneration

from hf_plm import PLMProcessor, TrainConfig
from hf_plm.batching.batch import PackedBatch, Sample, Tiles
from hf_plm.batching.pack import assemble
from hf_plm.generation.decoder import groups_in
from hf_plm.generation.step import decode_step
from hf_plm.models import forward, head, memory
from hf_plm.models.attention import KeptKeys, use_packed_attention
from hf_plm.models.devices import inference
from hf_plm.models.families import family_of
from hf_plm.models.kv_cache import Group, KVCache, LaneToken, tokens_held
from hf_plm.models.lora import add_lora
from hf_plm.models.memory import Hardware, MemoryModel, ModelShape, Workload
from hf_plm.models.placement import Checkpointing, ModelSetup, freeze_parts

CPU = torch.device("cpu")
_MOVES_NOTHING = ("empty", "_unsafe_view", "lift_fresh", "detach", "device", "promote_types")


class Tally(TorchDispatchMode):
    """Kernels, the bytes of element-wise ones, and the most memory that live tensors take."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = self.elementwise_bytes = self.live = self.peak = 0
        self._known: set[int] = set()

    def hold(self, tensor: torch.Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in self._known:
            self._known.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = ([one for one in tree_leaves(some) if torch.is_tensor(one)] for some in (args, result))
        for tensor in outputs:
            self.hold(tensor)
        name = func.overloadpacket.__name__
        if outputs and not (func.is_view or any(word in name for word in _MOVES_NOTHING)):
            self.kernels += 1
            if kind_of(name) == "element-wise work and copies":
                moved = outputs * 2 if name in ("embedding", "index_select", "index") else inputs + outputs
                self.elementwise_bytes += sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in moved)
        return result


def kind_of(operator: str) -> str:
    if "attention" in operator:
        return "attention"
    return "matrix products" if operator.rstrip("_").endswith(("mm", "convolution")) else "element-wise work and copies"


@contextmanager
def compilers_counts() -> Iterator[list[Counter[str]]]:
    """For each graph that is compiled meanwhile: its kernels, and the bytes that the generated ones read and write."""
    graphs: list[Counter[str]] = []

    def note(nodes: list[Any]) -> list[Any]:
        kernels = [node for node in nodes if "Nop" not in type(node).__name__ and not _is_alias(node)]
        generated = [node for node in kernels if not node.is_extern()]
        graphs.append(Counter(kernels=len(kernels), bytes=sum(one.get_read_write_buffers_sizes() for one in generated)))
        return nodes

    with inductor.patch(_post_fusion_custom_pass=note, force_disable_caches=True):
        yield graphs


def _is_alias(node: Any) -> bool:
    """One output of a kernel that has several."""
    return type(getattr(node, "node", None)).__name__ == "MultiOutput"


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """The backward pass needs CPU tensors, so those are given a GPU's sizes of chunk."""
    with (
        patch.object(forward, "_PIXELS_AT_ONCE", 2**40),
        patch.dict(head._LOGITS_PER_CHUNK, cpu=head._LOGITS_PER_CHUNK["cuda"]),
        patch.object(memory, "cpu_supports", lambda dtype: True),
    ):
        yield


def rows_about_an_image(tiles: int, lengths: list[tuple[int, int]]) -> PackedBatch:
    """Each row has a question and an answer of these lengths."""
    random, samples = np.random.default_rng(0), []
    start = np.concatenate([random.integers(1000, size=30), -1 - np.arange(tiles).repeat(256)])
    for row, (question, answer) in enumerate(lengths):
        ids = np.concatenate([start, [row], random.integers(1000, size=question + answer - 1)])
        samples.append(Sample(ids, np.where(np.arange(len(ids)) < len(ids) - answer, -100, ids), row))
    pixels = torch.zeros(tiles, 3, 448, 448, dtype=torch.uint8)
    return assemble(samples, Tiles(pixels), PLMProcessor(llama3_tokenizer()))


class Trainee(NamedTuple):
    model: torch.nn.Module
    shape: ModelShape
    offloads: bool

    def step(self, batch: PackedBatch) -> None:
        elsewhere = saved_tensors_hooks(
            lambda one: (one.shape, one.dtype), lambda one: torch.empty(one[0], dtype=one[1])
        )
        with torch.autocast("cpu", torch.bfloat16), elsewhere if self.offloads else nullcontext():
            loss = head.next_token_loss(self.model, batch).loss_sum
        loss.backward()


@contextmanager
def trainee(
    shape: PerceptionLMConfig, config: TrainConfig, checkpointing: Checkpointing, is_fake: bool = True
) -> Iterator[Trainee]:
    """A model as `train` holds it in bf16."""
    with torch.device("meta" if is_fake else "cpu"):
        model = PerceptionLMForConditionalGeneration(shape)
    freeze_parts(model, config.freeze or [])
    sizes = ModelShape.of(family_of(model))
    with ExitStack() as stack:
        stack.enter_context(as_on_a_gpu())
        stack.enter_context(use_packed_attention(model))
        adapted = add_lora(model, config, None, []) if config.lora_rank else model
        setup = ModelSetup(adapted, torch.device("meta") if is_fake else CPU, torch.bfloat16, keep_originals=False)
        setup.place()
        if any(checkpointing):
            setup.checkpoint_activations(checkpointing)
        if is_fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            _replace_tensors(adapted, lambda one: torch.empty(one.shape, dtype=one.dtype))
        yield Trainee(adapted.train(), sizes, checkpointing.offloads)


def _replace_tensors(model: torch.nn.Module, make: Callable[[torch.Tensor], torch.Tensor]) -> None:
    made = {one: torch.nn.Parameter(make(one), one.requires_grad) for one in model.parameters()}  # Tied ones stay so.
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, made.get(parameter, parameter))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, make(buffer))


def peak_and_estimate(
    shape: PerceptionLMConfig, config: TrainConfig, checkpointing: Checkpointing, batch: PackedBatch
) -> tuple[int, float]:
    """Of live tensors in a step, with the weights and AdamW's state. With `metrics`, of generation in its place."""
    tokens, tiles = batch.input_ids.numel(), len(batch.tiles)
    workload = Workload(tokens, batch.num_targets, tiles, 1024, 448)
    with trainee(shape, config, checkpointing) as own, Tally() as tally:
        plan = MemoryModel(own.shape, config, workload, Hardware("cpu", torch.bfloat16, 1))
        for tensor in (*own.model.parameters(), *own.model.buffers(), batch.tiles):
            tally.hold(tensor)
        state = [torch.empty(2, *one.shape) for one in own.model.parameters() if one.requires_grad]
        if config.metrics:
            _fill_cache(own.model, batch, config, plan.room_for_cache(checkpointing) // (2 * own.shape.cached_values))
        for _ in range(0 if config.metrics else config.gradient_accumulation):
            own.step(batch)
        del state
        return tally.peak, plan.tensors(checkpointing)


def _fill_cache(model: torch.nn.Module, batch: PackedBatch, config: TrainConfig, room: int) -> None:
    """Prefill as many copies of the batch as a round would take, and give all their answers their full length."""
    prefills: list[tuple[KeptKeys, list[Group]]] = []
    each, length = config.num_generations, config.max_new_tokens
    with inference(model), torch.autocast("cpu", torch.bfloat16):
        while True:
            groups = groups_in(batch, [0], len(prefills))
            if prefills and tokens_held(groups * (len(prefills) + 1), each * (len(prefills) + 1), length) > room:
                break
            prefills.append((KeptKeys(), groups))
            forward.hidden_states(model, batch, prefills[-1][0])
        cache = KVCache(prefills)
        cache.open_lanes(count := each * len(prefills))
        for lane in range(count):
            cache.start_row(lane, lane // each)
        cache._make_room(length)
        ids = torch.zeros(count, dtype=torch.long)
        decode_step(family_of(model).language_model, ids, *cache.step(list(map(LaneToken, range(count)))))
