"""Search results as one HTML file, with embedded thumbnails."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from mapvl.processing import read_image

THUMBNAIL_SIDE = 320
STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)); gap: 1.5em }
figure { margin: 0 }
img { width: 100%; height: 200px; object-fit: contain; background: #f3f3f3 }
figcaption { overflow-wrap: anywhere }
"""


def render_contact_sheet(title: str, notice: str, images: Sequence[tuple[str, str]]) -> str:
    """Returns the page. `images` holds each path with its formatted confidence."""
    figures = "".join(
        f'<figure><a href="{escape(Path(path).absolute().as_uri())}"><img alt="" src="{render_thumbnail(path)}"></a>'
        f"<figcaption><b>{escape(confidence)}</b> {escape(path)}</figcaption></figure>\n"
        for path, confidence in images
    )
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{STYLE}</style>'
    return f"<!doctype html>\n{head}\n<h1>{escape(title)}</h1><p>{escape(notice)}</p>\n<main>\n{figures}</main>\n"


def render_thumbnail(path: str) -> str:
    """Returns a thumbnail of the image at `path` as a data URL."""
    image, file = read_image(path, min_side=THUMBNAIL_SIDE), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
