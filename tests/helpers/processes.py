"""Waiting for processes, and for what a test needs."""

import os
import time

import psutil
import pytest


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def require(present, advice):
    """CI installs everything, so there a missing part is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)
