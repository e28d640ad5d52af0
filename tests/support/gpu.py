"""The mark of a test that runs kernels. `pytest -m gpu` selects them."""

import pytest
import torch

_skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def needs_gpu(test):
    return pytest.mark.gpu(_skip(test))


def on_gpu(*values):
    """A parameter with which a test runs kernels."""
    return pytest.param(*values, marks=[pytest.mark.gpu, _skip])
