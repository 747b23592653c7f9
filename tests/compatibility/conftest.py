from pathlib import Path

import pytest

FORMAT_DIRECTORIES = sorted(Path(__file__).parent.glob("format_*"))


@pytest.fixture(params=FORMAT_DIRECTORIES, ids=lambda path: path.name)
def frozen_directory(request):
    """The files that `freeze.py` wrote with one release."""
    return request.param
