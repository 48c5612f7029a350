"""Self-contained HTML pages, in which users' text stays text."""

import base64
import io

import jinja2
from PIL import Image

from hf_plm.errors import escape


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_plm.reports", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(**values)


def data_url(picture: Image.Image) -> str:
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
