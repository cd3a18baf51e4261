"""Cases of a parametrized test that `make test` leaves out. CONTRIBUTING.md says which command runs which."""

import pytest


def slow(*values, id=None):
    """Return a case that `make test-slow` runs, and so does CI."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def exhaustive(*values, id=None):
    """Return a case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, id=id)
