"""The training throughput rows of `benchmarks/run.py`, with tiny models."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest

from benchmarks import map_training, step_timer, training_throughput
from tests.helpers import ROOT


def test_tiny_throughput_rows_report_rates_after_another_row_fails(monkeypatch, capsys):
    names = [workload.name for workload in training_throughput.WORKLOADS]
    monkeypatch.setattr(map_training, "benchmark_pretrain_step", lambda: 1 / 0)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["run.py", "--tiny", "--json", "--profile", "--only", "map-pretrain-step", *names])
    with pytest.raises(SystemExit, match=r"^failed: map-pretrain-step$"):
        runpy.run_path(str(ROOT / "benchmarks/run.py"), run_name="__main__")
    output = capsys.readouterr()
    rows = json.loads(output.out)
    assert [row["name"] for row in rows] == names
    for row in rows:
        assert row["ratio"] == pytest.approx(row["ours"] / row["baseline"])
        assert "over 3 steps of 4" in row["note"]
    assert output.err.count("Self CPU time total") == len(names)


def test_step_timer_restarts_after_compilation_and_after_micro_batch_change(monkeypatch):
    trainer, clock = SimpleNamespace(workload=None, loop=SimpleNamespace(settings=None)), SimpleNamespace()
    monkeypatch.setattr(step_timer, "time", clock)
    timer = step_timer.StepTimer(trainer, warmup_seconds=2, min_steps=2, min_seconds=3)
    monkeypatch.setattr(timer, "measure_loader_rate", lambda _: 0)
    with pytest.raises(step_timer.TimingFinished):
        for step in range(1, 100):  # Each takes one second.
            clock.perf_counter = lambda step=step: step
            trainer.loop.settings = 64 if step < 8 else 32
            monkeypatch.setattr(step_timer, "compiler_counters", {"stats": {"unique_graphs": int(step >= 4)}})
            timer.on_step_end()
    assert [record.time for record in timer.timed_records] == [10, 11, 12, 13]
