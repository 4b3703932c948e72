import pytest

from tests.learner.kernels import gpu_code


@pytest.fixture
def fast():
    """The settings under which a learner runs the code that is made for a GPU."""
    with gpu_code():
        yield {"fast_kernels": True}
