"""Checks the README and `docs/` against the code."""

import re
import runpy
from contextlib import chdir
from dataclasses import fields

import pytest
from transformers import PreTrainedConfig, TrainingArguments

from mapvl import MapvlTrainingArguments
from mapvl.modeling import CONFIGS
from tests.helpers import ROOT, extract_python_blocks, run_without_mapvl, write_noise_image
from tests.processing.test_video_reading import write_video

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, map_checkpoint, finetuned_map_runs, univl_runs, swinpde_checkpoint):
    """A directory with the checkpoints, datasets and media files that the manual's Python blocks name."""
    directory = tmp_path_factory.mktemp("manual")
    checkpoints = {"quickstart": map_checkpoint, "mine": map_checkpoint, "swinpde-tiny-caption": swinpde_checkpoint}
    checkpoints |= {task: checkpoint for task, (checkpoint, _) in finetuned_map_runs.items()}
    checkpoints |= {f"univl-tiny-{task}": univl_runs[task][0] for task in ("caption", "vqa")}
    (directory / "runs").mkdir()
    for name, checkpoint in checkpoints.items():
        (directory / "runs" / name).symlink_to(checkpoint)
    for seed, name in enumerate(("left", "right", "photo")):
        write_noise_image(directory / f"{name}.jpg", seed)
    write_video(directory / "clip.mp4", range(10))
    with chdir(directory):
        runpy.run_path(str(ROOT / "examples/sample_data.py"))["main"](train_row_count=120, validation_row_count=12)
    return directory


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if extract_python_blocks(text)])
def test_python_blocks_run_in_page_order(page, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    code = re.sub(r"max_steps=\d+", "max_steps=2", "\n".join(extract_python_blocks(PAGES[page])))
    exec(compile(code, page, "exec"), {"__name__": "__main__"})


def test_first_readme_block_runs_without_mapvl(working_directory):
    output = run_without_mapvl(extract_python_blocks(PAGES["README.md"])[0], working_directory).stdout
    assert output.splitlines()[-1] == "torch.Size([1, 96]) torch.Size([1, 96])"


def test_relative_links_resolve_to_files_and_headings():
    links = [
        (page, *link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    ]
    assert links
    for page, target, anchor in links:
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), f"{page} links to {target}"
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page} links to {target}#{anchor}"


def list_undocumented_fields(dataclass, base_class, *pages):
    """Returns the fields that `dataclass` adds to `base_class`, and that no code span of `pages` starts with."""
    documented = set(re.findall(r"`(?:--)?(\w+)", "".join(PAGES[f"docs/reference/{page}"] for page in pages)))
    inherited = {field.name for field in fields(base_class)}
    return [field.name for field in fields(dataclass) if field.init and field.name not in inherited | documented]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_reference_lists_every_config_field(model_type):
    assert list_undocumented_fields(CONFIGS[model_type], PreTrainedConfig, "config.md") == []


def test_reference_lists_every_training_option():
    pages = ("training-options.md", "commands.md", "python-api.md")
    assert list_undocumented_fields(MapvlTrainingArguments, TrainingArguments, *pages) == []
