"""Patches of a volume in an object store fetch only the bytes that they need."""

import numpy as np
import pytest

from stoker import Loader
from tests.views.test_patches import corners_of, saved

VOLUME = np.random.default_rng(0).random((64, 512, 512), np.float32)


@pytest.mark.parametrize("kind", ["zarr", "hdf5", "npy"])
def test_a_few_patches_fetch_a_small_share_of_the_volume(s3, tmp_path, kind):
    (folder := tmp_path / "volume").mkdir()
    saved(kind, folder / "a", {"x": VOLUME}, (32, 32, 32))
    s3.put(folder)
    (name,) = (path.name for path in folder.iterdir())
    data = s3.open({"x": f"{s3.url}/volume/{name}"}).patches((16, 16, 16), count=4)
    with Loader(data, 2, shuffle=True, workers=0) as loader:
        before = s3.proxy.sent
        assert len(corners_of(loader, {"x": VOLUME}, (16, 16, 16))) == 4
    assert 4 * 16**3 * 4 < s3.proxy.sent - before < VOLUME.nbytes / 4
