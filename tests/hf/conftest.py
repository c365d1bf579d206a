import warnings

import pytest

from normfast.generation.generate import FallbackWarning


@pytest.fixture(autouse=True)
def fast_loops_only():
    """Equalling transformers proves nothing if the call was handed to it."""
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield
