"""A system call filter that keeps a program to one process, so that limits on a process are limits on the program.

RLIMIT_NPROC cannot do this: it does not apply to root, and GPU containers run as root.
"""

import errno
import struct

# The audit architecture, the number of clone, and the calls to refuse: fork and vfork where they exist, then
# shmget, msgget, semget and memfd_create, whose memory no limit on the address space counts.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 29, 68, 64, 319)),
    "aarch64": (0xC00000B7, 220, (194, 186, 190, 279)),
}
MACHINES = tuple(_MACHINES)

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_CLONE3, _CLONE_THREAD, _X32 = 435, 0x10000, 0x40000000


def single_process_filter(machine: str) -> bytes:
    """Classic BPF. An instruction is (operation, steps to skip if true, steps to skip if false, operand)."""
    architecture, clone, refused = _MACHINES[machine]
    refuse, absent = (_RETURN, 0, 0, _FAIL | errno.EPERM), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    program += [(_IF_EQUAL, 0, 1, _CLONE3), absent]  # a filter cannot read its flags; libc then uses clone
    for number in refused:
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    program += [(_IF_EQUAL, 0, 3, clone), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_BITS, 1, 0, _CLONE_THREAD), refuse]
    program += [(_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
