import numpy as np
import pytest
from PIL import Image

from support.digits import trained_digits


@pytest.fixture(scope="session")
def digits():
    return trained_digits()


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (30, 12, 12, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{n}.png")
    return folder
