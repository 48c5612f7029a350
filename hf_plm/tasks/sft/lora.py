"""LoRA for a PLM, through peft."""

from pathlib import Path
from typing import Any

import torch

from hf_plm.models.adapters import save_base
from hf_plm.processor import PLMProcessor
from hf_plm.run_folder import BASE
from hf_plm.tasks.base import RunContext


def with_lora(run: RunContext, model: Any, processor: PLMProcessor, base: str | None) -> Any:
    """The model, with adapters in its language model. `base` is where exactly these weights can be loaded from."""
    from peft import LoraConfig, get_peft_model

    config = run.config
    layers = [
        name
        for name, module in model.named_modules()
        if "language_model" in name and isinstance(module, torch.nn.Linear)
    ]
    if base and not (Path(base) / "adapter_config.json").exists():
        base = str(Path(base).resolve()) if Path(base).exists() else base
    elif run.folder:
        base = f"../{BASE}"
        if run.is_first_rank and not (run.is_resumed and (run.folder / BASE).exists()):
            save_base(model, processor, run.folder / BASE)
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=rf".*language_model.*\.({'|'.join(sorted({name.rpartition('.')[2] for name in layers}))})",
        modules_to_save=None if "projector" in (config.freeze or ()) else ["multi_modal_projector"],
    )
    torch.manual_seed(config.seed)
    adapted = get_peft_model(model, lora)
    adapted.peft_config["default"].base_model_name_or_path = base
    if run.returns_model:
        run.stack.callback(lambda: adapted.float().merge_and_unload())
    return adapted
