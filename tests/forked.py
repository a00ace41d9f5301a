"""Run `bt` commands cheaply, each in a fork of a process that has done its imports, and break them on purpose."""

import errno
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import chdir, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from support import nested_config, write_bundle, write_scans


@dataclass(frozen=True)
class Done:
    code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stderr + self.stdout


class Forked:
    """A context manager that is called like `bt`, in the present folder and environment.

    A `fault` is "stop", "kill" or "full", with the number of the moment at which it strikes. A moment is an update of
    the weights, or comes just before a file is renamed or removed. With `at="step"`, only updates count.
    """

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, __file__], **pipes)
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def __call__(self, *arguments, code=None, fault=None, at="any"):
        order = {"arguments": list(map(str, arguments)), "folder": str(Path.cwd()), "fault": fault, "at": at}
        print(json.dumps(order | {"environment": dict(os.environ)}), file=self._server.stdin, flush=True)
        done = Done(**json.loads(self._server.stdout.readline()))
        assert "Traceback" not in done.output and "bug in `bt`" not in done.output, done.output
        assert code in (None, done.code), done.output
        return done


def _serve():
    from bundle_trainer.optimizations.process import import_quickly

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import_quickly()
    _warm_up()
    tried = set()
    for line in sys.stdin:
        with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr, TemporaryFile("w+") as modules:
            if not (pid := os.fork()):
                _become_bt(json.loads(line), stdout, stderr, modules)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            for file in (stdout, stderr, modules):
                file.seek(0)
            print(
                json.dumps({"code": code, "stdout": stdout.read(), "stderr": stderr.read()}), file=answers, flush=True
            )
            # What this command imported on its way, later ones need not.
            for name in modules.read().split():
                if name not in sys.modules and name not in tried:
                    tried.add(name)
                    with suppress(ImportError):  # Some modules are made, not found.
                        importlib.import_module(name)
            gc.freeze()


def _warm_up():
    """Pay once for what a process does only the first time. With the API loaded, `bt` does not start itself again."""
    from bundle_trainer import api

    with TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"BT_CACHE_DIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        bundle, data = write_bundle(Path("bundle"), nested_config()), write_scans(Path("scans"), count=3)
        api.evaluate(api.train(bundle, data=data, max_iterations=1, workers=0))


def _become_bt(order, stdout, stderr, modules):
    code = 1
    try:
        from bundle_trainer.cli import main

        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        os.chdir(order["folder"])
        os.environ.clear()
        os.environ.update(order["environment"])
        sys.argv = ["bt", *order["arguments"]]
        signal.alarm(600)
        if order["fault"]:
            _arm(*order["fault"], order["at"], order["folder"])
        main()
    except SystemExit as stop:
        code = stop.code or 0
        print(*sys.modules, file=modules, flush=True)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def _arm(fault, moment, at, folder):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    moments = count(1)

    def tick(*_):
        if next(moments) != moment:
            return
        if fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGTERM)

    def audit(event, arguments):
        is_change = event in ("os.rename", "os.remove") and str(arguments[0]).startswith(folder)
        if is_change and os.path.lexists(arguments[0]):
            tick()

    register_optimizer_step_post_hook(tick)
    if at == "any":
        sys.addaudithook(audit)


if __name__ == "__main__":
    _serve()
