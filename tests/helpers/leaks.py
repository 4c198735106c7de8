"""The memory that a process has allocated and not freed.

The resident size can't show a leak, since it also grows as the heap fragments.
"""

import ctypes
import os

COUNTS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in COUNTS]


def measured_environ():
    """For the process that is measured. Python's own objects then count too.

    oneDNN's cache of kernels fills whenever a policy's replies take new shapes. This one is full from the start.
    """
    return os.environ | {"PYTHONMALLOC": "malloc", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}


def allocated_megabytes():
    assert os.environ["PYTHONMALLOC"] == "malloc"
    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return (info.uordblks + info.hblkhd) / 2**20
