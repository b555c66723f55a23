import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test workers already fill the cores

import edgekit  # noqa: F401  (switches telemetry off before any test imports a runtime)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("EDGEKIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no test data at {folder}: set EDGEKIT_DATA")
    return folder


@pytest.fixture(autouse=True)
def seeded_torch():
    """Layers that a test builds get the same weights on every run."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
