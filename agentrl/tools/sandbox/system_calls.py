"""A seccomp filter against the system calls that lead around a workspace's walls and limits."""

import errno
import platform
import struct

from agentrl.errors import RunError

# The keyrings hold the user's keys. The others make memory that belongs to no process and no folder, which no limit
# would count. For each: its numbers on x86-64 and on 64-bit Arm.
_REFUSED = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "io_uring_setup": (425, 425),
}
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # its place above, and the kernel's id for it
_FIRST_X32_CALL = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE = 0, 4  # offsets in seccomp_data
_ALLOW, _FAIL = 0x7FFF0000, 0x50000 | errno.ENOSYS  # as on a kernel without the call, which programs are ready for


def seccomp_program() -> bytes:
    """In classic BPF, as bubblewrap takes it. An instruction is an operation, two jumps and a value."""
    if platform.machine() not in _ARCHITECTURES:
        raise RunError(f"the sandbox runs on {' and '.join(_ARCHITECTURES)}, and not on {platform.machine()}")
    place, architecture = _ARCHITECTURES[platform.machine()]
    fail = (_RETURN, 0, 0, _FAIL)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), fail]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), fail]
    for numbers in _REFUSED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[place]), fail]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
