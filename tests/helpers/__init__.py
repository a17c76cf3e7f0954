"""Helpers that tests of several directories share."""

from tests.helpers.commands import ROOT, launch_two_processes, run_cli, run_cli_expecting_error, run_without_mapvl
from tests.helpers.data_files import (
    make_numbered_example,
    make_scene_rows,
    write_dataset,
    write_noise_image,
    write_shards,
)
from tests.helpers.models import (
    IMAGE_TOWERS,
    SIZES,
    TEXT_TOWERS,
    make_frame_tower_values,
    make_inputs_with_special_tokens,
    make_random_inputs,
    make_tiny_map_config,
    make_tiny_swinpde_config,
    make_tiny_univl_config,
    perturb_weights,
    select_unpadded_row,
)
from tests.helpers.outputs import (
    MARKUP_INJECTION_TEXT,
    RELIABILITY_METRICS,
    extract_card_code,
    extract_python_blocks,
    load_weights,
)

__all__ = [
    "IMAGE_TOWERS",
    "MARKUP_INJECTION_TEXT",
    "RELIABILITY_METRICS",
    "ROOT",
    "SIZES",
    "TEXT_TOWERS",
    "extract_card_code",
    "extract_python_blocks",
    "launch_two_processes",
    "load_weights",
    "make_frame_tower_values",
    "make_inputs_with_special_tokens",
    "make_numbered_example",
    "make_random_inputs",
    "make_scene_rows",
    "make_tiny_map_config",
    "make_tiny_swinpde_config",
    "make_tiny_univl_config",
    "perturb_weights",
    "run_cli",
    "run_cli_expecting_error",
    "run_without_mapvl",
    "select_unpadded_row",
    "write_dataset",
    "write_noise_image",
    "write_shards",
]
