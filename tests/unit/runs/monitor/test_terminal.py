"""What is drawn in the terminal."""

from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.summary import curve


def test_text_cannot_steer_the_terminal():
    assert printable("\x1b[2J[bold]Łódź\r\x9b\n") == "\\u001b[2J[bold]Łódź\\u000d\\u009b\n"


def test_a_curve_is_scaled_to_its_height_and_width():
    assert curve([0, 1, 2], height=2) == ["  +2.00 │  ▁▁██", "  +0.00 │▁▁████"]
    assert {len(line) for line in curve(range(1000))} == {69}
