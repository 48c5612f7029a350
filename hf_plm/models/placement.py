"""How a model is held: frozen parts, dtypes, 4-bit weights, activation checkpointing and sharding.

Training, `evaluate` and `generate` all come here for these.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_plm.errors import UsageError
from hf_plm.families.family import blocks_in
from hf_plm.models.adapters import has_adapter, merged_weights, without_wrapper
from hf_plm.models.families import family_of, parts_by_name, trained_parts
from hf_plm.models.quantization import dequantize, is_quantization_state, quantizable_layers, quantize
from hf_plm.models.save import LazyTensor, LazyWeights


class Checkpointing(NamedTuple):
    """How many of the first blocks of the language model and of the tower compute their activations again."""

    language: int = 0
    vision: int = 0
    offloads: bool = False  # What is still kept of the forward pass waits in the host's memory.


def freeze_parts(model: nn.Module, frozen: list[str]) -> None:
    """Freeze these parts, and whatever the model never uses: ranks would wait for ever for that gradient."""
    parts, unused = parts_by_name(model), family_of(model).unused_in_tower
    for name, parameter in model.named_parameters():
        if parts[name] in frozen or (parts[name] == "vision" and any(f".{word}" in name for word in unused)):
            parameter.requires_grad_(False)


def needs_tiles_always(model: nn.Module, world_size: int) -> bool:
    """Whether a batch of text alone would leave other ranks waiting for gradients, or reach no trained weight."""
    trained = trained_parts(model)
    return "language" not in trained or (world_size > 1 and trained != {"language"})


def checkpoint_timm_towers(model: nn.Module, enable: bool = True) -> None:
    """transformers' switch for activation checkpointing does not reach them."""
    for module in model.modules():
        if hasattr(module, "timm_model"):
            module.get_submodule("timm_model").set_grad_checkpointing(enable)  # type: ignore[operator]


def compile_blocks(model: nn.Module, **options: Any) -> list[nn.Module]:
    """Compile each block of the tower and of the language model as one graph, for all lengths, and return them."""
    # A block sets a context variable of transformers', which would otherwise break the graph of one that recomputes.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    family = family_of(model)
    blocks = blocks_in(family.tower) + blocks_in(family.language_model)
    for block in blocks:
        block.compile(dynamic=True, **options)
    return blocks


def _widen_buffers(module: nn.Module) -> None:
    """A model that was loaded in 16 bits has rounded its buffers too, such as timm's table of rotary angles."""
    buffers = module.named_buffers(recurse=False)
    narrow = {name: buffer for name, buffer in buffers if buffer.dtype in (torch.bfloat16, torch.float16)}
    for name, buffer in narrow.items():
        setattr(module, name, buffer.float())
    if narrow and hasattr(module, "init_non_persistent_buffers"):
        module.init_non_persistent_buffers()  # type: ignore[operator]


class ModelSetup:
    """Puts a model, with any adapter, on its device a tensor at a time, so that there is never a second copy of it.

    Trained weights become float32, and frozen ones `dtype`, which is that of autocast. Where that or quantisation would
    change a frozen weight, the tensor as it was loaded is kept for saving. If it is mapped from a file, that is free.
    """

    def __init__(
        self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype, keep_originals: bool = True
    ) -> None:
        self.model, self._device, self._dtype, self._keep_originals = model, device, dtype, keep_originals
        self.is_sharded = False
        self._sharded_root: nn.Module | None = None
        self._inner = without_wrapper(model)
        self._names = {module: name for name, module in self._inner.named_modules()}
        self._originals: dict[str, torch.Tensor] = {}
        self._unquantized: dict[str, nn.Linear] = {}
        self._checkpoints_activations = False
        self._compiled: list[nn.Module] = []
        self._parts = parts_by_name(self._inner)
        self._trained_parts = set() if has_adapter(model) else trained_parts(model)

    def place(self, load_in_4bit: bool = False) -> None:
        if load_in_4bit:
            self._quantize()
        self._cast(self._inner)
        self._inner.to(self._device)  # for the buffers

    def shard(self, root: nn.Module, world_size: int) -> None:
        """In place of `place`: FSDP2, a block at a time. `root` holds the model, and takes the loss in its forward."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        self.is_sharded, self._sharded_root = True, root
        mesh = init_device_mesh(self._device.type, (world_size,))
        policy = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in reversed(blocks_in(self._inner)):  # Where blocks are nested, the inner ones come first.
            self._cast(block)
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        self._cast(self._inner)
        fully_shard(root, mesh=mesh, mp_policy=policy)
        register_fsdp_forward_method(root, "call")

    def reshard(self) -> None:
        """After a forward pass with no backward one, the model's parameters are gathered copies and not its own."""
        if self._sharded_root is not None:
            self._sharded_root.reshard()  # type: ignore[operator]

    def _cast(self, top: nn.Module) -> None:
        for module in top.modules():
            prefix = self._names.pop(module, None)  # Only the modules that are still to be placed have a name here.
            if prefix is None:
                continue
            if hasattr(module, "cast_input_dtype_enabled") and self._dtype != torch.float32:
                # peft would copy each adapter's input to float32, and autocast would copy it back.
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
            _widen_buffers(module)
            for name, parameter in module.named_parameters(prefix, recurse=False):
                loaded, dtype = parameter.data, self._dtype_for(name, module, parameter)
                if self._keep_originals and dtype not in (loaded.dtype, torch.float32):
                    self._originals[name] = loaded.cpu()
                parameter.data = loaded.to(self._device, dtype)

    def _dtype_for(self, name: str, module: nn.Module, parameter: nn.Parameter) -> torch.dtype:
        # Among trained layers, a frozen norm gets float32 inputs, which it cannot take with 16-bit weights.
        among_trained = self._parts[name] in self._trained_parts and not isinstance(module, nn.Linear | nn.Embedding)
        return torch.float32 if parameter.requires_grad or among_trained else self._dtype

    def _quantize(self) -> None:
        for name, linear in quantizable_layers(self._inner).items():
            del self._names[linear]
            self._inner.set_submodule(name, quantize(linear, self._device, self._dtype))
            if self._keep_originals:
                self._unquantized[name] = linear.cpu()

    def checkpoint_activations(self, blocks: Checkpointing | None = None) -> None:
        """In these blocks or, with None, in all blocks of any model."""
        model = self._inner
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"A {model.config.model_type} model has no activation checkpointing. Turn it off.")
        self._checkpoints_activations = True
        model.activation_checkpointing_enable({"use_reentrant": False})
        # Only reentrant checkpoints need that, and it would send a backward pass through a frozen tower.
        model.disable_input_require_grads()
        checkpoint_timm_towers(model, blocks is None or blocks.vision > 0)
        if blocks is not None:
            family = family_of(model)
            language, vision = blocks_in(family.language_model), blocks_in(family.tower)
            for block in language[blocks.language :] + vision[blocks.vision :]:
                if isinstance(block, GradientCheckpointingLayer):
                    block.gradient_checkpointing = False

    def compile(self) -> None:
        self._compiled = compile_blocks(self.model)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """That of the model inside any peft wrapper: trained weights as they are, frozen ones as they were loaded."""
        tensors = {name: tensor for name, tensor in self._inner.state_dict().items() if not is_quantization_state(name)}
        for name, linear in self._unquantized.items():
            tensors |= linear.state_dict(prefix=f"{name}.")
        return tensors | self._originals

    def full_weights(self) -> LazyWeights:
        """The weights of a plain model that computes what was trained."""
        weights = {name: LazyTensor.of(tensor) for name, tensor in self.state_dict().items()}
        for name in self._unquantized:  # The rest has learned to work with these, errors and all.
            load = partial(dequantize, self._inner.get_submodule(name))
            weights[f"{name}.weight"] = weights[f"{name}.weight"]._replace(dtype=self._dtype, load=load)
        return merged_weights(self.model, weights) if has_adapter(self.model) else weights

    def restore(self) -> None:
        """Undo what was done to the frozen weights and the blocks."""
        for module in self._compiled:
            module._compiled_call_impl = None  # There is no public way.
        if self._checkpoints_activations:
            self._inner.activation_checkpointing_disable()
            checkpoint_timm_towers(self._inner, False)
        for name, linear in self._unquantized.items():
            self._inner.set_submodule(name, linear)
        if self._unquantized:  # Whole, it may not fit on the device.
            self._inner.cpu()
        for name, original in self._originals.items():
            parameter = self._inner.get_parameter(name)
            parameter.data = original.to(parameter.device)
