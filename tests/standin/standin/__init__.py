"""A stand-in for CUDA or MPS on a CPU build of torch: real values, and a device's rules.

    STANDIN=cuda:2 PYTHONPATH=tests/standin bt train ./bundle --gpus 0,1

| Variable | Means |
|---|---|
| `STANDIN` | `cuda:N` or `mps` |
| `STANDIN_MAJOR` | The compute capability, by default 8 |
| `STANDIN_FAULT` | `driver`: it is too old for torch. `kernels`: torch has none for the last GPU |
| `STANDIN_BYTES` | The memory of each device, by default 16 GiB |
| `STANDIN_LOG` | A process that uses a device lists its waits in this file, with its rank or `main` as the suffix |

It cannot show races between streams, real memory, speed, cuDNN, NCCL itself, Inductor or CUDA's own autocast lists.
torch's own ways to add a device do not serve: a PrivateUse1 backend cannot be named "cuda", and MetaTensor rejects
wrapper subclasses and FakeTensors.
"""

import atexit
import os
import threading

import torch

from standin import backends, machine, nccl
from standin.tensors import DeviceRules


def install():
    if machine.KIND == "cuda":
        backends.install_cuda()
        nccl.install()
        os.register_at_fork(after_in_child=machine.note_fork)
    else:
        backends.install_mps()
    torch.serialization.register_package(1, _saved_location, _restore)
    bootstrap = threading.Thread._bootstrap_inner

    def in_thread(self):  # Modes belong to a thread.
        with DeviceRules():
            bootstrap(self)

    threading.Thread._bootstrap_inner = in_thread
    atexit.register(machine.write_waits)
    DeviceRules().__enter__()


def _saved_location(storage):
    return str(storage.standin.device) if hasattr(storage, "standin") else None


def _restore(storage, location):
    if not location.startswith(machine.KIND):
        return None
    machine.place(storage, machine.named(location))
    return storage
