"""`inspect` as one self-contained HTML page."""

from pathlib import PurePath

from hf_plm.core.annotation import Annotation, LabelKind
from hf_plm.media.regions import RowRegions
from hf_plm.reports.rows import Preview, RowView, describe_cut, frame_tag
from hf_plm.reports.templates import data_url, render


def render_page(views: list[RowView], **facts: object) -> str:
    """`facts` are the template's other names: title, summary, settings, bins and errors."""
    rows = [
        {
            "view": view,
            "figures": [_figure(preview, view, boxed=index == 0) for index, preview in enumerate(view.previews)],
        }
        for view in views
    ]
    return render("page.html", rows=rows, **facts)


def _figure(preview: Preview, view: RowView, boxed: bool) -> dict[str, object]:
    visual, size, images = preview
    regions = RowRegions.from_json(view.conversation.regions).in_image(size) if boxed else []
    annotation = Annotation.from_json(view.conversation.annotation)
    labels = list(annotation.labels) if annotation.kind == LabelKind.OBJECTS else list(map(str, range(len(regions))))
    reasons = annotation.reasons_left_out(len(labels))
    tags = [frame_tag(visual, index) for index in range(len(visual.frames))]
    return {
        "images": list(zip(map(data_url, images), tags or [""], strict=True)),
        "grid": visual.grid,
        "boxes": list(zip((one.in_percent() for one in regions), labels, reasons, strict=False)),
        "caption": f"{PurePath(visual.media.path).name or 'embedded'} · {size[0]}×{size[1]} · {describe_cut(visual)}",
        "is_video": bool(visual.frames),
    }
