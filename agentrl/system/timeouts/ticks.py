"""Time limits that are counted in ticks, and not read off the clock.

A process may stand still: it is suspended, or the garbage collector or other code holds it. However long that lasts,
a wait loses only one tick, and so does not blame the code that it waits for.
"""

TICKS = 10  # into which a wait is divided


def ticks(seconds: float) -> list[float]:
    """The lengths of the short waits that make up a wait of `seconds`."""
    return [seconds / TICKS] * TICKS
