"""The `--cuda` option."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import stillframe as sf
from stillframe import testing

@testing.inject_backend_tests(None, [{}, {"backend": "native"}])
class TestInjected:
    def test_config(self, backend_config):
        print("\\nconfig", backend_config.wrap(lambda x: x + 1)(sf.ones(2)).device)

def test_tester():
    def double(x):
        places.add(x.device)
        return x * 2

    places = set()
    testing.function_tester(double, lambda x: x * 2, [sf.ones(2).numpy()], backends=())
    print("\\ntester", *places)
"""


def run_pytest(folder, option):
    (folder / "test_it.py").write_text(TESTS)
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "tests.conftest", option, folder]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=root, env=hidden, capture_output=True, text=True)


def test_without_a_device_it_fails(tmp_path):
    done = run_pytest(tmp_path, "--cuda")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--cuda cannot run" in done.stderr and "cuda:0" in done.stderr


def test_tests_are_repeated_on_the_device(imitated, tmp_path):
    report = run_pytest(tmp_path, "--cuda-imitation").stdout
    assert "6 passed" in report
    for place in ("cpu", "cuda:0"):
        assert (report.count(f"config {place}"), report.count(f"tester {place}")) == (2, 1)
