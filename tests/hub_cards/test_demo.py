"""The demo page, in Chromium."""

import json
import shutil

import gradio as gr
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from mapvl.commands import demo
from mapvl.hub_cards.app import build_demo
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from tests.helpers import run_cli, write_noise_image

OFFLINE_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MARKUP = "<img src=x onerror=alert(1)> $x$ **"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_uploaded_image_and_question_display_answers_as_text(finetuned_map_runs, tmp_path, monkeypatch):
    directory, image_file = (
        shutil.copytree(finetuned_map_runs["vqa"][0], tmp_path / "run"),
        write_noise_image(tmp_path / "photo.png", 0),
    )
    Image.open(image_file).save(image_file := tmp_path / "photo.HEIC")
    config = json.loads((directory / "config.json").read_text())
    config["id2label"] = {index: f"{MARKUP}{label}**" for index, label in config["id2label"].items()}
    (directory / "config.json").write_text(json.dumps(config))
    answers = run_cli("answer", image_file, "how many shapes?", "--model", directory, "--json")

    def submit_question(blocks):
        assert blocks.local_url.startswith("http://127.0.0.1:")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=OFFLINE_CHROMIUM_FLAGS
            ).new_page()
            page.route(lambda url: not url.startswith(blocks.local_url), lambda route: route.abort())
            page.goto(blocks.local_url)
            page.locator("input[type=file]").first.set_input_files(tmp_path / "photo.png")
            expect(page.locator("img[src*='photo.png']")).to_be_visible(timeout=30_000)
            page.locator("input[type=file][accept*='.heic']").set_input_files(image_file)
            expect(page.locator("img[src*='image.png']")).to_be_visible(timeout=30_000)
            page.get_by_label("Question").fill("how many shapes?")
            page.get_by_role("button", name="Ask").click()
            for answer in answers:
                expect(page.get_by_text(answer["answer"], exact=True).last).to_be_visible(timeout=30_000)
        blocks.close()
        visited.append(True)

    visited = []
    monkeypatch.setattr(gr.Blocks, "block_thread", submit_question)
    demo.main([str(directory)])
    assert visited


def test_demo_of_each_task_answers_its_card_example(map_checkpoint, finetuned_map_runs, univl_runs, swinpde_checkpoint):
    for directory in (
        map_checkpoint,
        finetuned_map_runs["reasoning"][0],
        univl_runs["classification"][0],
        univl_runs["caption"][0],
        swinpde_checkpoint,
    ):
        blocks = build_demo(build_pipeline(*load_checkpoint(str(directory))), str(directory))
        (examples,) = [block for block in blocks.blocks.values() if isinstance(block, gr.Dataset)]
        assert len(blocks.fns[0].fn(*examples.raw_samples[0])) > 1
