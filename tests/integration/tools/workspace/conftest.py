import shutil

import psutil
import pytest

from agentrl.system.cleanup import cleaning_up
from tests.helpers.processes import require


@pytest.fixture(autouse=True)
def nothing_is_left():
    require(shutil.which("bwrap"), "needs bubblewrap")
    before = set(psutil.Process().children(recursive=True))
    with cleaning_up():
        yield
    assert set(psutil.Process().children(recursive=True)) <= before
