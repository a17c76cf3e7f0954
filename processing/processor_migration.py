"""The table that maps the processor fields of checkpoint format 1 to their current names on load."""

from collections.abc import Mapping
from typing import Any

FIELD_RENAMES = {
    "crop": "do_center_crop",
    "crop_rounds_down": "floor_crop_offset",
    "albef_text": "use_albef_preprocessing",
}


def migrate_processor_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored fields of a processor or an image processor under their current names."""
    return {FIELD_RENAMES.get(name, name): value for name, value in values.items()}
