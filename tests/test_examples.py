"""The examples, run as a user runs them. Each also checks its own results."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def run(name, folder, *arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_train_digits(tmp_path):
    pytest.importorskip("sklearn")
    lines = run("train_digits.py", tmp_path)
    assert "translations 1, graph breaks 0" in lines
    assert float(lines[-1].removeprefix("test accuracy ")) >= 0.95


def test_heat_equation(tmp_path):
    image = pytest.importorskip("PIL.Image")
    lines = run("heat_equation.py", tmp_path, "--size", "40", "--steps", "500")
    assert [line.split()[0] for line in lines] == ["NumPy", "compiled", "saved"]
    with image.open(tmp_path / "heat.png") as picture:
        brightness = np.asarray(picture).mean(axis=(0, 2))
    assert brightness[0] > brightness[100] > brightness[-1]


def test_fit_ode(tmp_path):
    lines = run("fit_ode.py", tmp_path)
    assert "translations 1, graph breaks 0" in lines
    assert float(lines[-1].split()[1]) == pytest.approx(0.3, abs=0.01)
