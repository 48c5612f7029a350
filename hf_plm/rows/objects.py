"""A row's `objects`: the class and the box of each thing in its image, as the Hub's datasets list them."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from hf_plm.core.annotation import CROWD, DIFFICULT, Annotation, LabelKind, class_name
from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.media.box_formats import to_xywh
from hf_plm.media.objects import NO_OBJECTS, LabelledBox
from hf_plm.media.regions import Region
from hf_plm.rows.boxes import as_box, box_format_in
from hf_plm.rows.fields import Fields, Number, as_flag, as_list, as_text, is_missing, normalize_key, parse_cell_if_valid

NO_AREA = "no area"
BOX_KEYS = ("bbox", "bboxes", "box", "boxes")
CLASS_KEYS = (
    *("category_name", "class_name", "category", "categories", "label", "labels", "class", "classes", "name", "names"),
    *("category_id", "class_id"),
)
_FLAGS = {"iscrowd": CROWD, "is_crowd": CROWD, "difficult": DIFFICULT}


class _Object(NamedTuple):
    named: LabelledBox  # in units that serve only to sort it
    box: list[float]
    left_out: str


def lists_objects(value: object) -> bool:
    """Whether it has classes and boxes, or is an empty list of them. ms-swift's `objects` has no classes."""
    value = parse_cell_if_valid(value)
    first = value[0] if isinstance(value, list | tuple) and value else value
    keys = set(map(normalize_key, first)) if isinstance(first, Mapping) else set()
    return value in ([], ()) or not (keys.isdisjoint(BOX_KEYS) or keys.isdisjoint(CLASS_KEYS))


def objects_as_answer(row: Fields) -> tuple[Annotation, list[str]]:
    """Give the row an answer with a tag for each object. Also returns why each of the others is left out."""
    box_format, given = box_format_in(row), parse_cell_if_valid(row.take("objects"))
    if isinstance(given, Mapping):
        given = {key: one for key, one in given.items() if normalize_key(key) in (*BOX_KEYS, *CLASS_KEYS, *_FLAGS)}
        given = {key: one for key, one in given.items() if one is not None}
        counts = {key: len(as_list(one, f"objects.{key}")) for key, one in given.items()}
        if len(set(counts.values())) > 1:
            raise bad_value("the length of each list in objects", counts, "one item for each object")
    items = as_list(given, "objects") if given else []
    objects = [_as_object(item, f"object {number}", box_format) for number, item in enumerate(items, start=1)]
    kept = [one for one in objects if one.left_out != NO_AREA]
    kept.sort(key=lambda one: (bool(one.left_out), one.named.place))
    lines = [f"{one.named.label} <|bbox{index}|>" for index, one in enumerate(kept) if not one.left_out]
    row.put("answer", "\n".join(lines) or NO_OBJECTS, "objects")
    row.put("bbox", [one.box for one in kept], "objects")
    annotation = Annotation(
        LabelKind.OBJECTS,
        labels=[one.named.label for one in kept],
        left_out=[one.left_out for one in kept if one.left_out],
        image_id=take_image_id(row),
    )
    return annotation, [one.left_out for one in objects if one.left_out]


def take_image_id(row: Fields) -> int | str | None:
    given = row.take("image_id")
    if isinstance(given, Number):
        return int(given) if given.isdecimal() else str(given)
    return given if isinstance(given, int | str) else None


def _as_object(item: object, name: str, box_format: str) -> _Object:
    values = {normalize_key(key): one for key, one in item.items()} if isinstance(item, Mapping) else {}
    name += f" (id {quoted(values['id'])})" if values.get("id") is not None else ""
    box, label = (
        next((values[key] for key in keys if not is_missing(values.get(key))), None) for keys in (BOX_KEYS, CLASS_KEYS)
    )
    if box is None or label is None:
        raise bad_value(name, item, '{"category": "mug", "bbox": [20, 10, 40, 30]}')
    label, box = class_name(as_text(label, f"the class of {name}")), as_box(box, f"the box of {name}")
    if not label or "<|" in label or Region.find(label):
        raise DataError(f"the class of {name} is {quoted(label)}", "Give it a plain name.", cause="bad value")
    (left, top, width, height), _ = to_xywh(box, box_format, (1, 1))
    left_out = next((why for key, why in _FLAGS.items() if as_flag(values.get(key))), "")
    return _Object(
        LabelledBox(label, Region(left, top, left + width, top + height)),
        box,
        NO_AREA if min(width, height) == 0 else left_out,
    )


def refuse_class_numbers(row: Fields, labels: Sequence[str]) -> None:
    """For a row without its dataset's features, in which a `ClassLabel` is a number like any other."""
    given = row.peek("objects")
    for item in given if isinstance(given, list | tuple) else [given]:
        for key, value in item.items() if isinstance(item, Mapping) else ():
            first = value[0] if isinstance(value, list | tuple) and value else value
            if normalize_key(key) in CLASS_KEYS and isinstance(first, Integral) and str(first) in labels:
                raise DataError(
                    f"objects.{key} holds the integer {first}, and a raw row does not tell whether that is a "
                    "ClassLabel's number",
                    "Pass the dataset through prepare_dataset, which gives a class its name, if it has one.",
                    cause="ambiguous answer",
                )
