"""The text of `--help`."""

import shutil
import textwrap
from dataclasses import fields

from hf_plm.cli.commands import COMMANDS, Command
from hf_plm.config.base import Setting, flag, flags_of, takes_many, value_type

# Sections, and the settings in each, in the order of how often they are needed.
_SECTIONS = {
    "Data": "data columns media_root on_error split ignore_columns encoding allow_urls datasets_yaml streaming "
    "stream_buffer num_proc",
    "Optimization": "warmup_steps freeze projector_learning_rate vision_learning_rate weight_decay max_grad_norm "
    "final_rate_share optimizer",
    "LoRA": "lora_alpha lora_targets lora_dropout",
    "Batches": "max_tokens micro_batch_size gradient_accumulation batch_size max_batch_tiles packing",
    "Evaluation": "eval_data eval_split eval_share eval_every metrics baseline swap_media run best_metric "
    "greater_is_better early_stopping deliver max_eval_rows sample_answers strip_full_stop generate",
    "Generation": "max_new_tokens temperature system start_time end_time generation_batch_size steps",
    "Logs, checkpoints and output": "resume overwrite save_every keep_checkpoints save_dtype log_every report_to "
    "push_to_hub hub_private",
    "Memory and speed": "load_in_4bit precision max_memory activation_checkpointing share_prefix max_group_size "
    "cache_features compile num_workers auto_loss_scaling",
    "Several GPUs": "replication_factor fsdp step_timeout",
    "Model and image processing": "max_length max_tiles max_frames tiling overflow vision_model tokenizer tile_size "
    "pooling_ratio conversation_format",
    "DPO and GRPO": "objective beta sft_weight simpo_gamma rewards reward_weights num_generations",
    "Classification and masked models": "task image_size from_scratch flip min_crop_share mixup label_smoothing "
    "mask_share",
}
_CONFIG_HELP = "A YAML file of these settings, or the name of an included one. Flags override it. Default: none."
_PLACEHOLDERS: dict[object, str] = {int: "N", float: "NUMBER", dict[str, str]: "MAPPING"}
_TEXT_COLUMN = 32
_MAX_WIDTH = 120


def overview() -> str:
    commands = "\n".join(f"  {name:<9} {command.summary}" for name, command in COMMANDS.items())
    return (
        "Fine-tune Meta's Perception Language Model. To see it work:\n\n  hf-plm demo\n\n"
        f"usage: hf-plm COMMAND [options]\n\n{commands}\n\nhf-plm COMMAND --help lists its options."
    )


def command_help(program: str, command: Command) -> str:
    unlisted = {item.name: item for item in fields(command.settings)}

    def entries(names: list[str]) -> list[str]:
        items = [unlisted.pop(name) for name in names if name in unlisted]
        return [_entry(_spelling(item), _description(item, item.name in command.required)) for item in items]

    sections = {"Most used": [*entries([*command.required, *command.most_used]), _entry("--config FILE", _CONFIG_HELP)]}
    sections |= {title: entries(names.split()) for title, names in _SECTIONS.items()}
    sections["Other"] = entries(list(unlisted))
    parts = [
        command.summary,
        "\n".join(f"  {example}" for example in command.examples),
        " ".join(["usage:", program, *(name.upper() for name in command.positionals), "[options]"]),
        *("\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines),
    ]
    return "\n\n".join(parts)


def _spelling(item: Setting) -> str:
    flags = ", ".join(flags_of(item))
    if value_type(item) is bool:
        return flags if item.default is False else f"{flags}, {flag(f'no_{item.name}')}"
    placeholder = _PLACEHOLDERS.get(value_type(item), item.name.rpartition("_")[2].upper())
    return f"{flags} {'|'.join(item.metadata['choices']) or placeholder}{' ...' if takes_many(item) else ''}"


def _description(item: Setting, is_required: bool) -> str:
    if is_required:
        return f"{item.metadata['help']} Required."
    if item.default is None:
        default = item.metadata["unset"] or "none"
    elif isinstance(item.default, bool):
        default = "on" if item.default else "off"
    else:
        default = item.default
    return f"{item.metadata['help']} Default: {default}."


def _entry(spelling: str, description: str) -> str:
    width = min(max(shutil.get_terminal_size().columns, 2 * _TEXT_COLUMN), _MAX_WIDTH)
    indent, head = " " * _TEXT_COLUMN, f"  {spelling}  "
    text = textwrap.fill(description, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return head + text[len(head) :] if len(head) <= _TEXT_COLUMN else f"  {spelling}\n{text}"
