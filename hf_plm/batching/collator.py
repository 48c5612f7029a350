"""`PLMCollator`: rows to a batch, with their pixels loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import torch

from hf_plm.batching.batch import PackedBatch, Sample
from hf_plm.batching.feature_cache import FeatureCache
from hf_plm.batching.moving_boxes import require_boxes_to_follow
from hf_plm.batching.pack import assemble, load_tiles
from hf_plm.batching.shared_memory import share_or_explain
from hf_plm.core.conversation import BOX_FORMATS, IGNORE_INDEX
from hf_plm.errors import DataError, UsageError, require_choice
from hf_plm.media.transforms import Transform
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, Row, is_example, with_media_under
from hf_plm.processor.in_memory import as_file, parse_rows
from hf_plm.processor.processor import own_processor
from hf_plm.rows.parser import ParseOptions
from hf_plm.storage import PathLike


@dataclass
class PLMCollator:
    """A data collator whose batches are the keyword arguments of the transformers model.

    It takes prepared examples, or raw rows in any known format. For raw rows, a stock `Trainer` needs
    `remove_unused_columns=False`.

    Args:
        processor (`PLMProcessor`): The processor that prepared the examples, or that will encode the raw rows.
        packing (`bool`, *optional*, defaults to `False`):
            Join the examples into one row, in which they cannot see each other, instead of padding them on the right.
        transform (`Callable`, *optional*):
            Augmentation: a function from PIL image to PIL image, applied at each read before tiles are cut.
            Boxes follow one of torchvision's v2; with boxes, any other may only change colours or resize.
            Unlike `PLMTrainer`, a stock `Trainer` applies it to held-out rows too, and does not resume it exactly.
        for_generation (`bool`, *optional*, defaults to `False`):
            Give prompts without their last answers, padded on the left, for `model.generate` and `Seq2SeqTrainer`.
            They have no `labels`, from which that would take a false loss. For `compute_metrics`, use `PLMTrainer`.
        media_root (`str` or `os.PathLike`, *optional*):
            Where raw rows' paths start, by default the working folder; and where examples' media has moved to.
        columns (`dict[str, str]`, *optional*): For raw rows, as in `read_conversations`.
        ignore_columns (`list[str]`, *optional*): For raw rows, as in `read_conversations`.
        box_format (`str`, *optional*, defaults to `"xywh"`): For raw rows, as in `read_conversations`.
        prompt (`str`, *optional*): For raw rows, as in `read_conversations`.
        system (`str`, *optional*): For raw rows, as in `read_conversations`.

    Example:

    ```python
    >>> processor = PLMProcessor.from_pretrained("facebook/Perception-LM-1B")
    >>> batch = PLMCollator(processor)([{"image": "a.jpg", "question": "What is this?", "answer": "A mug."}])
    >>> sorted(batch)
    ['attention_mask', 'input_ids', 'labels', 'pixel_values']
    ```
    """

    processor: PLMProcessor
    packing: bool = False
    _: KW_ONLY
    transform: Transform | None = None
    for_generation: bool = False
    media_root: PathLike | None = None
    columns: Mapping[str, str] | None = None
    ignore_columns: Sequence[str] = ()
    box_format: str = "xywh"
    prompt: str | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        own_processor(self.processor, "PLMCollator")
        require_choice("box_format", self.box_format, BOX_FORMATS)
        self._has_tried_transform = False
        if self.for_generation and self.packing:
            raise UsageError("model.generate cannot take packed prompts. With for_generation, turn packing off.")

    def __call__(self, examples: Sequence[Row | Example]) -> dict[str, torch.Tensor | bool]:
        """Load the examples' pixels, and make a batch.

        Args:
            examples (`list[dict]`): Rows of the dataset from `prepare_dataset`, or raw rows.

        Returns:
            `dict`: `input_ids` and `labels`, with `attention_mask` or, if packed, `position_ids` and `use_cache`. If
            there is media, `pixel_values` holds all rows' tiles as floats, of shape `(1, tiles, 3, size, size)` for
            PLM, and `(rows, most tiles, 3, size, size)` for SmolVLM.

        Raises:
            `DataError`: If a row is bad, or an image or video cannot be loaded.
        """
        if self.transform and not self._has_tried_transform:
            examples = encoded = self.encode(examples)
            self._has_tried_transform = require_boxes_to_follow(self.transform, encoded, self.processor)
        batch = self.pack(examples, seed=int(torch.randint(2**31, ())) if self.transform else 0)
        if batch.errors:
            raise batch.errors[0]
        inputs = self._padded_on_the_left(batch) if self.for_generation else _with_labels(batch)
        if len(batch.tiles):
            layout = self.processor.image_layout
            counts = (batch.input_ids == layout.tokenizer.image_token_id).sum(1) // layout.tokens_per_tile
            pixels = layout.stack_tiles(self.processor.normalize(batch.tiles[batch.tile_index]), counts.tolist())
            inputs["pixel_values"] = pixels
            share_or_explain(pixels)
        return inputs

    def encode(self, rows: Sequence[Row | Example]) -> list[Example]:
        """Examples from rows, prepared or raw; with `for_generation`, prompts."""
        options = ParseOptions(
            columns=self.columns,
            ignore_columns=self.ignore_columns,
            box_format=self.box_format,
            prompt=self.prompt,
            system=self.system,
            for_prompts=self.for_generation,
            lacks_features=True,
        ).asking_as(self.processor.task_defaults)
        rows = with_media_under(rows, self.media_root) if self.media_root else rows
        raw = [as_file(row) for row in rows if not is_example(row)]
        if not (raw or self.for_generation):
            return list(map(Example.from_row, rows))
        conversations, encoder = iter(list(parse_rows(raw, options, self.media_root))), self.processor.encoder()
        if self.for_generation:
            encoder.teaches = False
            prompts = [
                encoder.as_prompt(Example.from_row(row))
                if is_example(row)
                else encoder.encode_prompt(next(conversations))
                for row in rows
            ]
            if error := next(filter(None, [prompt.cut_error for prompt in prompts]), None):
                raise error
            return prompts
        return [Example.from_row(row) if is_example(row) else encoder.encode(next(conversations)) for row in rows]

    def pack(
        self,
        rows: Sequence[Row | Example],
        share_prefix: bool = False,
        always_tiles: bool = False,
        *,
        scopes: Sequence[int] | None = None,
        seed: int = 0,
        feature_cache: FeatureCache | None = None,
    ) -> PackedBatch:
        """The batch for our own forward pass and loss. Rows that cannot be loaded are left out, and listed in it.

        Rows with the same number in `scopes` get the same draw of the transform; by default, all do that share.
        """
        examples, processor = self.encode(rows), self.processor
        scopes = scopes or ([0] * len(examples) if share_prefix else range(len(examples)))
        tiles, numbers, examples = load_tiles(examples, scopes, processor, self.transform, seed, feature_cache)
        samples = []
        for row, (example, own_tiles) in enumerate(zip(examples, numbers, strict=True)):
            ids, labels = processor.unfold(example)
            if not isinstance(own_tiles, DataError):
                ids[ids == processor.tokenizer.image_token_id] = -1 - np.repeat(own_tiles, processor.tokens_per_tile)
                samples.append(Sample(ids, labels, row, example.origin))
        batch = assemble(
            samples, tiles, processor, packing=self.packing, always_tiles=always_tiles, share_prefix=share_prefix
        )
        return replace(batch, errors=tuple(error for error in numbers if isinstance(error, DataError)))

    def _padded_on_the_left(self, batch: PackedBatch) -> dict[str, torch.Tensor | bool]:
        assert batch.attention_mask is not None
        mask = batch.attention_mask.flip(1)
        ids = torch.full_like(mask, self.processor.tokenizer.pad_token_id)
        ids[mask.bool()] = batch.input_ids[batch.attention_mask.bool()]
        return {"input_ids": ids, "attention_mask": mask}


def _with_labels(batch: PackedBatch) -> dict[str, torch.Tensor | bool]:
    labels = torch.full_like(batch.input_ids, IGNORE_INDEX)
    labels.view(-1)[batch.target_positions + 1] = batch.target_ids
    if batch.position_ids is not None:
        # With a cache or an attention mask, transformers lets packed samples see each other.
        return {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False, "labels": labels}
    assert batch.attention_mask is not None
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "labels": labels}


@dataclass(frozen=True)
class Packer:
    """`PLMCollator.pack` with a run's settings, as a data loader calls it. Packed rows always share what they can."""

    processor: PLMProcessor
    packing: bool = True
    _: KW_ONLY
    always_tiles: bool = False
    transform: Transform | None = None
    draws_once: bool = False  # for all the rows about an image, so that they can still share it
    feature_cache: FeatureCache | None = None

    def __call__(self, rows: Sequence[Row | Example], seed: int = 0, scopes: list[int] | None = None) -> PackedBatch:
        return PLMCollator(self.processor, self.packing, transform=self.transform).pack(
            rows,
            self.packing,
            self.always_tiles,
            scopes=[0] * len(rows) if self.draws_once else scopes or range(len(rows)),
            seed=seed,
            feature_cache=self.feature_cache,
        )

    def repack(self, samples: Sequence[Sample], batch: PackedBatch) -> PackedBatch:
        """Other samples about a batch's images, which are not loaded again."""
        return assemble(samples, batch.all_tiles(), self.processor, always_tiles=self.always_tiles)
