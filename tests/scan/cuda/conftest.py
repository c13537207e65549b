import pytest


@pytest.fixture(autouse=True)
def nothing_unwritten_passes(poisoned_memory):
    pass
