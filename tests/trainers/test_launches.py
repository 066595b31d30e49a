"""Each framework's checks, in one launch."""

import pytest

from tests.trainers.support import checks_in, launch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LAUNCHES = {
    "lightning": ("on_lightning", 2, "torch"),
    "accelerate": ("on_accelerate", 2, "torch"),
    "transformers": ("on_transformers", 2, "torch"),
    "keras_torch": ("on_keras", 2, "torch"),
    "keras_jax": ("on_keras", 1, "jax"),
    "page": ("on_page", 1, "torch"),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_checks_pass_on_every_rank(name, tmp_path):
    module, ranks, backend = LAUNCHES[name]
    results = launch(module, tmp_path, ranks, KERAS_BACKEND=backend)
    assert list(results) == checks_in(module) != []
    for check, failure in results.items():
        assert not failure, f"{check}:\n{failure}"
