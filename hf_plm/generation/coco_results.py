"""Predicted objects in the form that COCO's tools and servers score."""

import json
from collections.abc import Iterable
from pathlib import Path

from hf_plm.answers.objects import class_key
from hf_plm.config.base import required
from hf_plm.config.commands import GenerateConfig
from hf_plm.config.train import EvaluateConfig
from hf_plm.core.conversation import RowKind
from hf_plm.data.held_out_split import in_split, scored_sources
from hf_plm.errors import UsageError, plural, quoted
from hf_plm.log import get_logger
from hf_plm.outputs import OutputFile
from hf_plm.sources.coco import category_ids
from hf_plm.sources.files import has_instances
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.shards import list_shards
from hf_plm.sources.spec import parse_sources
from hf_plm.sources.text import open_text
from hf_plm.storage import JsonDict, content_checksum

logger = get_logger(__name__)

_PURPOSE = "COCO's results"


class CocoResults:
    def __init__(self, path: str, config: EvaluateConfig | GenerateConfig) -> None:
        self._file = OutputFile("coco_results", path, config)
        self._file.require_free_for(_PURPOSE)
        if self._file.path in {
            Path(one).resolve() for one in (config.predictions, getattr(config, "html", None)) if one
        }:
            raise UsageError(f"coco_results is {path}, and so is another output. Give each its own name.")
        options = ReadOptions.from_config(config, RowKind.PROMPTS)
        given = parse_sources(required(config.data, "data"), config.datasets_yaml)
        sources = scored_sources(config, options) if isinstance(config, EvaluateConfig) else in_split(given, options)
        shards = list_shards(sources, options)
        source = Path(shards[0].place if len(shards) == 1 else "")  # Two files would have the same image ids.
        if not (source.is_file() and has_instances(source, config.encoding, options.known_columns)):
            raise UsageError(
                f"coco_results needs the ids in one COCO file, and the data is {quoted(config.as_dict()['data'])}. "
                "Give such a file, or leave it out: the predictions have each object too."
            )
        with open_text(source, config.encoding) as text:
            self._categories = {class_key(name): number for name, number in category_ids(text, str(source)).items()}

    def write(self, records: Iterable[JsonDict]) -> None:
        found = [(record["image_id"], one) for record in records if "image_id" in record for one in record["objects"]]
        results = [
            {"image_id": image, "category_id": category, "bbox": _xywh(*one["pixels"]), "score": one["confidence"]}
            for image, one in found
            if (category := self._categories.get(class_key(one["label"]))) is not None
        ]
        content = json.dumps(results).encode()
        if kept := self._file.write(content, f"{_PURPOSE} {content_checksum(content)}", keeps_other=True):
            logger.warning("%s held other results, which are now in %s.", self._file.path.name, kept.name)
        unknown = f"; it leaves out {len(found) - len(results):,} of no category" if len(results) < len(found) else ""
        logger.info("%s has %s%s.", self._file.path.name, plural(len(results), "object"), unknown)


def _xywh(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, round(right - left, 1), round(bottom - top, 1)]
