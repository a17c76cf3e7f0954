import pytest
import torch
from PIL import Image

from mapvl import figures
from mapvl.modeling import Gaussian
from tests.helpers import MARKUP_INJECTION_TEXT, run_cli, run_cli_expecting_error, write_noise_image


def test_ellipse_contains_95_percent_of_projected_samples():
    log_std = torch.randn(1, 8).expand(3, 8)
    basis = torch.linalg.qr(torch.randn(8, 2)).Q.T
    means = torch.tensor([[9.0, 0], [-9, 1], [0, -4]]) @ basis
    centers, covariances = figures.project_gaussians([Gaussian(means, log_std)])
    plane = torch.linalg.lstsq((means - means.mean(0)) @ basis.T, centers.float()).solution.T @ basis
    torch.testing.assert_close(torch.pdist(centers).float(), torch.pdist(means))
    samples = centers[0] + (torch.randn(40_000, 8) * log_std[0].exp()) @ plane.T
    ellipse = figures.make_ellipse(centers[0], covariances[0])
    inside = torch.tensor(ellipse.get_patch_transform().inverted().transform(samples)).norm(dim=1) <= 1
    assert inside.float().mean().item() == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("kind", ["ellipses", "curves", "reliability"])
def test_each_plot_kind_is_saved_and_not_overwritten(map_checkpoint, caption_dataset, tmp_path, kind):
    (directory := tmp_path / "run").mkdir()
    (directory / "trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}]}')
    command = ("plot", directory if kind == "curves" else map_checkpoint, "--kind", kind, "--dataset", caption_dataset)
    run_cli(*command, "--output", tmp_path / "plot.png")
    assert (31, 119, 180, 255) in Image.open(tmp_path / "plot.png").get_flattened_data()  # the first line's color
    assert "--overwrite" in run_cli_expecting_error(*command, "--output", tmp_path / "plot.png")


def test_caption_is_drawn_as_literal_text(map_checkpoint, univl_runs, tmp_path):
    """Parsed as math text, its `$x^$` would raise an error."""
    items = ("--images", write_noise_image(tmp_path / "image.png", 0), "--texts", MARKUP_INJECTION_TEXT)
    run_cli("plot", map_checkpoint, *items, "--output", tmp_path / "plot.svg")
    assert "$x^$" in (svg := (tmp_path / "plot.svg").read_text())
    assert "<script" not in svg
    assert "are for a MAP" in run_cli_expecting_error(
        "plot", univl_runs["pretraining"][0], *items, "--output", tmp_path / "other.png"
    )
