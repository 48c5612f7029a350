"""`inspect` as one self-contained HTML page."""

import base64
import io
import json
from importlib.resources import files
from pathlib import PurePath

import jinja2
from PIL import Image

from hf_plm.errors import escape
from hf_plm.reports.rows import Preview, RowView, describe_cut


def render_page(views: list[RowView], **facts: object) -> str:
    """`facts` are the template's other names: title, summary, settings, bins and errors."""
    rows = [
        {
            "view": view,
            "figures": [_figure(preview, view, boxed=index == 0) for index, preview in enumerate(view.previews)],
        }
        for view in views
    ]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape(value) if isinstance(value, str) else value,
    )
    template = environment.from_string(files("hf_plm.reports").joinpath("page.html").read_text("utf-8"))
    return template.render(rows=rows, **facts)


def _figure(preview: Preview, view: RowView, boxed: bool) -> dict[str, object]:
    visual, size, pictures = preview
    regions = json.loads(view.conversation.regions or "{}") if boxed else {}
    scale = (regions.get("width", size[0]), regions.get("height", size[1])) * 2
    return {
        "pictures": list(zip(map(_data_url, pictures), visual.frames or [None], strict=True)),
        "grid": visual.grid,
        "boxes": [
            [100 * value / side for value, side in zip(box, scale, strict=True)] for box in regions.get("bbox", [])
        ],
        "caption": f"{PurePath(visual.media.path).name or 'embedded'} · {size[0]}×{size[1]} · {describe_cut(visual)}",
        "is_video": bool(visual.frames),
    }


def _data_url(picture: Image.Image) -> str:
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
