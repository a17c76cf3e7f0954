"""Runs commands and programs, in this process or in subprocesses."""

import io
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from mapvl import cli

ROOT = Path(__file__).resolve().parents[2]


def run_cli(*argv):
    """Runs a command and returns the JSON that is its entire standard output."""
    with mock.patch.object(sys, "argv", ["mapvl", *map(str, argv)]), redirect_stdout(io.StringIO()) as output:
        cli.main()
    return json.loads(output.getvalue())


def run_cli_expecting_error(*argv):
    """Runs a command that must fail, and returns its one-line error message."""
    with redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit) as exit_info:
        run_cli(*argv)
    assert exit_info.value.code == 2
    last_line = errors.getvalue().strip().splitlines()[-1]
    assert last_line.startswith("mapvl: error: ")
    return last_line


def run_without_mapvl(code, cwd):
    """Runs `code` in a process that cannot import mapvl and has an empty modules cache."""
    with tempfile.TemporaryDirectory() as modules:
        command = [sys.executable, "-c", f"import sys; sys.modules['mapvl'] = None\n{code}"]
        environment = os.environ | {"HF_MODULES_CACHE": modules}
        process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process


def launch_two_processes(*commands):
    """Runs the commands sequentially in two distributed processes."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    launch = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    commands_json = json.dumps([[*map(str, command), "--use_cpu"] for command in commands])
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        *launch,
        ROOT / "tests/run_commands.py",
        commands_json,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, check=False, timeout=400
    )
    assert process.returncode == 0, process.stderr
    return process
