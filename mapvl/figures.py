"""Draws Gaussians as ellipses (Figs. 7 to 9), training curves and a reliability diagram."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.patches import Ellipse
from PIL import Image, ImageOps
from torch import Tensor

from mapvl.modeling import Gaussian
from mapvl.training.evaluation.calibration import (
    PredictionRecords,
    compute_expected_calibration_error,
    split_into_equal_bins,
)

RADIUS_OF_95_PERCENT = math.sqrt(-2 * math.log(0.05))  # in two dimensions
THUMBNAIL_SIDE = 112


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Sets the figures' style, in which a `$` in a caption is literal text."""
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "savefig.dpi": 120,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    ):
        yield


def project_gaussians(modalities: Sequence[Gaussian]) -> tuple[Tensor, Tensor]:
    """Returns the means (N, 2) and covariances (N, 2, 2) on the principal plane of the means within each modality.

    The projection is orthogonal, so each result is exactly the marginal of its Gaussian, and no distance grows.
    """
    means = torch.cat([gaussian.mean for gaussian in modalities]).double()
    variances = torch.cat([gaussian.std**2 for gaussian in modalities]).double()
    means = means - means.mean(0)
    # The modality gap would occupy one axis, so it has a small weight and only breaks ties.
    centered_means = torch.cat([*(gaussian.mean - gaussian.mean.mean(0) for gaussian in modalities), 1e-3 * means])
    plane = torch.linalg.svd(centered_means, full_matrices=False).Vh[:2]
    return means @ plane.T, torch.einsum("ad,nd,bd->nab", plane, variances, plane)


def to_point(center: Tensor) -> tuple[float, float]:
    return float(center[0]), float(center[1])


def make_ellipse(center: Tensor, covariance: Tensor, **style: Any) -> Ellipse:
    variances, directions = torch.linalg.eigh(covariance)
    width, height = (2 * RADIUS_OF_95_PERCENT * variances.sqrt()).tolist()
    angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
    return Ellipse(to_point(center), width, height, angle=angle, **style)


def draw_ellipses(
    modalities: Sequence[Gaussian], images: Sequence[Image.Image], texts: Sequence[str], paired: bool
) -> Figure:
    """Draws images and texts in two margins, each joined to its ellipse. If `paired`, a pair has one color."""
    centers, covariances = project_gaussians(modalities)
    figure = Figure((11, max(6, 0.8 * max(len(images), len(texts)))))
    axes = figure.add_axes((0.15, 0.07, 0.56, 0.85), title="Each ellipse holds 95 % of a Gaussian")
    axes.set_aspect("equal", adjustable="datalim")
    axes.yaxis.set_tick_params(labelleft=False)
    for offset, items in ((0, images), (len(images), texts)):
        top_to_bottom = centers[offset : offset + len(items), 1].argsort(descending=True).tolist()
        for rank, index in enumerate(top_to_bottom):
            item, center = items[index], centers[offset + index]
            color, height = f"C{index if paired else offset + index}", 1 - (rank + 0.5) / len(items)
            line_style = "--" if isinstance(item, str) else "-"
            style = {"facecolor": (color, 0.2), "edgecolor": color, "linestyle": line_style}
            axes.add_patch(make_ellipse(center, covariances[offset + index], **style))
            arrow_style = {"arrowstyle": "-", "color": color, "linewidth": 0.6, "linestyle": line_style}
            if isinstance(item, str):
                label = textwrap.fill("".join(c if c.isprintable() else " " for c in item), 34, max_lines=4)
                arrow_style["relpos"] = (0, 0.5)
                axes.annotate(
                    label,
                    to_point(center),
                    (1.03, height),
                    textcoords="axes fraction",
                    arrowprops=arrow_style,
                    color=color,
                    va="center",
                )
            else:
                image = OffsetImage(np.asarray(ImageOps.contain(item, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))), zoom=0.45)
                frame_style = {"edgecolor": color, "linewidth": 2}
                axes.add_artist(
                    AnnotationBbox(
                        image,
                        to_point(center),
                        (-0.14, height),
                        boxcoords="axes fraction",
                        arrowprops=arrow_style,
                        bboxprops=frame_style,
                        pad=0.1,
                    )
                )
    axes.autoscale_view()
    return figure


def draw_training_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """Draws a panel for each logged loss, and for each main metric on the model-selection split."""
    logged = dict.fromkeys(name for entry in history for name in entry)
    names = [name for name in logged if name.endswith(("loss", "accuracy", "_r1", "cider")) and name != "train_loss"]
    column_count = min(4, len(names))
    row_count = math.ceil(len(names) / column_count)
    figure = Figure((3.2 * column_count, 2.6 * row_count), layout="constrained")
    for index, name in enumerate(names, start=1):
        steps, values = zip(*((entry["step"], entry[name]) for entry in history if name in entry), strict=True)
        axes = figure.add_subplot(row_count, column_count, index, title=name, xlabel="step")
        axes.plot(steps, values, marker=".", color="C1" if name.startswith("eval_") else "C0")
    return figure


def draw_reliability_diagram(records: PredictionRecords) -> Figure:
    figure = Figure((5.5, 5.5), layout="constrained")
    title = f"{len(records.correctness)} predictions, in bins of equal size"
    axes = figure.add_subplot(title=title, xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1.01))
    axes.plot((0, 1), (0, 1), ":", color="gray")
    for name, confidence in (
        ("uncalibrated score", records.calibration_features["log_odds"].sigmoid()),
        ("confidence", records.confidence),
    ):
        if confidence is not None:
            points = [
                (confidence[indices].mean().item(), records.correctness[indices].mean().item())
                for indices in split_into_equal_bins(confidence)
            ]
            label = f"{name}: ECE {100 * compute_expected_calibration_error(confidence, records.correctness):.1f}"
            axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.legend()
    return figure
