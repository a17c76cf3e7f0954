"""Two processes split the work of evaluation and of feature caching, and get the results of one."""

import pytest
import torch

from mapvl.training.utils.process_group import ProcessGroup
from tests.training.evaluation.evaluate_on_two_ranks import VARIANTS, cache_features, calibrate_and_evaluate, run_rank


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("two-ranks")


@pytest.fixture(scope="module")
def rank_results(directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run_rank, (directory,), nprocs=2)
    return [torch.load(directory / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_ranks_give_the_metrics_of_one_and_each_encodes_half_of_the_images(variant, rank_results):
    expected = calibrate_and_evaluate(variant, ProcessGroup())
    first, second = (results[variant] for results in rank_results)
    assert first["metrics"] == second["metrics"]
    assert expected["metrics"][0]["ece"] is not None
    for metrics, expected_metrics in zip(first["metrics"], expected["metrics"], strict=True):
        assert metrics == pytest.approx(expected_metrics, abs=0.02)
    assert first["image_count"] + second["image_count"] == expected["image_count"]
    assert abs(first["image_count"] - second["image_count"]) == 1


@pytest.mark.parametrize(
    ("layout", "image_count"), [("one machine", 6), ("shared directory", 6), ("separate directories", 12)]
)
def test_feature_caching_is_split_and_each_rank_reads_all_states(layout, image_count, rank_results, tmp_path):
    expected = cache_features(tmp_path, "host", ProcessGroup())
    assert expected["image_count"] == 12
    for results in rank_results:
        torch.testing.assert_close(results[layout]["inputs"], expected["inputs"])
        assert results[layout]["image_count"] == image_count


def test_new_machine_reads_a_shared_cache_and_writes_no_other_machines_file(rank_results, directory):
    paths = list((directory / "shared directory").iterdir())
    assert len(paths) == 4  # For two towers and two machines.
    (lost_path := max(paths, key=lambda path: path.stat().st_size)).unlink()  # One machine's image states.
    contents = {path: path.read_bytes() for path in paths if path != lost_path}
    assert cache_features(lost_path.parent, "new host", ProcessGroup())["image_count"] == 6
    assert {path: path.read_bytes() for path in contents} == contents


def test_unreadable_image_on_one_rank_raises_on_both(rank_results):
    first, second = (results["error"] for results in rank_results)
    assert first == second
    assert "cannot read 1" in first
