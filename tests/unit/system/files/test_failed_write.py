"""An atomic write that fails."""

import pytest

from agentrl.system.files.atomic import atomic


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    with pytest.raises(OSError, match="disk full"), atomic(tmp_path / "checkpoint") as partial:
        partial.mkdir()
        (partial / "weights").write_text("half")
        assert not (tmp_path / "checkpoint").exists()
        raise OSError("disk full")
    assert not list(tmp_path.iterdir())
