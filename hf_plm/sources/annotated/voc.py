"""Pascal VOC: an XML file for each image, beside it or under `Annotations`, and the lists in `ImageSets/Main`."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from hf_plm.cache import warn_about_source
from hf_plm.errors import DataError, plural, quoted
from hf_plm.media.files import IMAGE_SUFFIXES
from hf_plm.sources.annotated.items import AnyCase, Item, Splits, by_split
from hf_plm.sources.splits import TRAIN, normal_split, split_named_in
from hf_plm.sources.text import file_errors, open_text
from hf_plm.storage import JsonDict

_FILES_LOOKED_AT = 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def voc_splits(folder: Path, files: Sequence[Path], encoding: str | None) -> Splits | None:
    labels = [file for file in files if file.suffix.lower() == ".xml"]
    if not any(_is_voc(file) for file in labels[:_FILES_LOOKED_AT]):
        return None
    images: defaultdict[str, list[Path]] = defaultdict(list)
    for file in (file for file in files if file.suffix.lower() in IMAGE_SUFFIXES):
        images[file.stem].append(file)
    # The lists with an underscore say which images have one class.
    lists = [file for file in files if file.match("ImageSets/Main/*.txt") and "_" not in file.stem]
    if not lists:
        if unlabelled := images.keys() - {file.stem for file in labels}:
            warn_about_source(
                f"{folder}: no XML file has the name of {plural(len(unlabelled), 'image')}, such as "
                f"{images[min(unlabelled)][0].name}. To teach that an image has no objects, give it one with none."
            )
        return {name: partial(_items, own, images, encoding) for name, own in by_split(labels, folder).items()}
    named: defaultdict[str, list[Path]] = defaultdict(list)
    for file in lists:
        named[normal_split(file.stem)].append(file)
    splits = {name: partial(_listed_items, own, [], images, encoding) for name, own in named.items()}
    if "trainval" in named and TRAIN not in named:
        splits[TRAIN] = partial(_listed_items, named["trainval"], named.get("val", []), images, encoding)
    return dict(sorted(splits.items()))


def _is_voc(file: Path) -> bool:
    with file_errors(str(file)), open_text(file) as text:
        start = text.read(1024)
    return "<annotation>" in start or "<annotation " in start


def _listed_items(
    lists: Sequence[Path], but_for: Sequence[Path], images: Mapping[str, list[Path]], encoding: str | None
) -> list[Item]:
    left_out, find = set(_listed(but_for, encoding)), AnyCase()
    return _items([find(one) or one for one in _listed(lists, encoding) if one not in left_out], images, encoding)


def _listed(lists: Sequence[Path], encoding: str | None) -> list[Path]:
    labels = []
    for file in lists:
        with file_errors(str(file)), open_text(file, encoding) as text:
            names = [name for line in text if (name := line.strip("\ufeff").strip())]
        stems = (Path(name).stem if Path(name).suffix.lower() in IMAGE_SUFFIXES else name for name in names)
        labels += [file.parents[2] / "Annotations" / f"{stem}.xml" for stem in stems]
    return labels


def _items(labels: Sequence[Path], images: Mapping[str, list[Path]], encoding: str | None) -> list[Item]:
    """An image is found by its file's name, as the `filename` inside goes stale when files are renamed."""
    items, is_labelled = [], any(label.exists() for label in labels)  # VOC's own test images are not.
    for label in labels:
        found = _nearest(label, images.get(label.stem, ()))
        if len(found) == 1 and not is_labelled:
            items.append(Item(found[0], partial(dict, image=found[0].absolute())))
        elif len(found) == 1:
            items.append(Item(label, partial(_row, label, found[0], encoding), str(found[0])))
        else:
            problem = f"its image may be any of {quoted(list(map(str, found)))}" if found else "no image has its name"
            remedy = f"Keep one image named {quoted(label.stem)} beside it, or under JPEGImages."
            items.append(Item.bad(label, DataError(problem, remedy, cause="missing image")))
    return items


def _nearest(label: Path, images: Sequence[Path]) -> list[Path]:
    """VOC's masks have the names of its images, and so may the images of another split."""

    def nearness(image: Path) -> tuple[int, bool, bool]:
        common = Path(os.path.commonpath([label, image]))
        own, other = (str(path.parent.relative_to(common)).lower() for path in (label, image))
        return len(common.parts), split_named_in(own) == split_named_in(other), other == "." or "images" in other

    if len(images) < 2:
        return list(images)
    best = max(map(nearness, images))
    return [image for image in images if nearness(image) == best]


def _row(label: Path, image: Path, encoding: str | None) -> JsonDict:
    content = label.read_bytes()
    text = content.decode(encoding) if encoding else content
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        remedy = "Mend it, with no entities of its own. If it is not UTF-8, set encoding."
        raise DataError(f"the XML cannot be read ({error})", remedy, cause="broken XML") from None
    if root.tag != "annotation":
        problem = f"the XML starts with {quoted(root.tag)}, and Pascal VOC's with 'annotation'"
        raise DataError(problem, "Move the file out of the folder.", cause="unknown row format")
    sides = {side: (root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")}
    size = {} if {"", "0"} & set(sides.values()) else sides  # Labelling tools write 0 if they cannot tell.
    objects = list(map(_object, root.findall("object")))
    return {"image": image.absolute(), "objects": objects, "box_format": "xyxy", **size}


def _object(element: Element) -> JsonDict:
    return {
        "name": element.findtext("name"),
        "bbox": [element.findtext(f"bndbox/{corner}") for corner in _CORNERS],
        "difficult": element.findtext("difficult"),
    }
