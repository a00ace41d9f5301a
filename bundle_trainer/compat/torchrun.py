"""Read how the ranks ended from torchrun's log, the only place where it tells. This imports no torch."""

import re
from typing import NamedTuple

_EXIT = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+) \(pid: (\d+)\)")


class Exit(NamedTuple):
    """A negative `code` is the signal that ended the rank. `forced` tells that torchrun itself killed it."""

    rank: int
    code: int
    forced: bool


def failed_exits(log: str) -> list[Exit]:
    forced = re.findall(r"Unable to shutdown process (\d+)", log)
    return [Exit(int(rank), int(code), pid in forced) for rank, code, pid in _EXIT.findall(log)]
