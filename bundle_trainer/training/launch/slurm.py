"""Write the `sbatch` script that trains planned runs, and resumes each whenever Slurm takes its nodes away."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from bundle_trainer.runs import Run
from bundle_trainer.runs.group import RunGroup

_SCRIPT = """\
#!/bin/bash
# Options given to sbatch override these, for example: sbatch --partition=gpu --mem=64G job.sbatch
{directives}

# One task for each device. `bt resume` starts a planned run and continues an interrupted one.
srun --kill-on-bad-exit=1 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" {python} -m bundle_trainer resume {run}
status=$?

# 143: the time was nearly up, and the run has saved and stopped. After a pre-emption Slurm requeues by itself.
if [ "$status" -eq 143 ]; then
    scontrol requeue "{job}"
fi
exit "$status"
"""


def write_script(run: Run) -> Path:
    return _write(run.folder, [run], shlex.quote(str(run.folder)), "$SLURM_JOB_ID", "%j")


def write_array_script(group: RunGroup) -> Path:
    """Write a job array with one job for each of a group's runs."""
    runs = group.runs
    place = shlex.quote(str(group.folder / f"{group.member}_")) + '"$SLURM_ARRAY_TASK_ID"'
    # One job of an array has the id of the whole array, by which all of them would be requeued.
    job = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    return _write(group.folder, runs, place, job, "%A_%a", f"array=0-{len(runs) - 1}")


def _gigabytes_of_task(run: Run) -> int:
    """The libraries and the loader workers, and a few whole scans. `bt` prepares no more at once than it is given."""
    profile = run.split.profile
    return 12 + math.ceil(4 * (profile.bytes_to_prepare if profile else 0) / 2**30)


def _write(folder: Path, runs: Sequence[Run], place: str, job: str, log_name: str, *more: str) -> Path:
    """`place` and `job` are the shell's words for the run that a job trains, and for that job."""
    compute, limits = runs[0].record.compute, [run.record.settings.time_limit or math.inf for run in runs]
    # Slurm splits a directive at spaces and expands % in a file name, and offers no escape for quotes or backslashes.
    log = f"{folder}/slurm-".replace("%", "%%") if re.fullmatch(r"""[^"\\\n]*""", str(folder)) else "slurm-"
    options = [
        "job-name=" + re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII),
        *more,
        f'output="{log}{log_name}.out"',
        "open-mode=append",
        f"nodes={compute.nodes}",
        f"ntasks-per-node={compute.procs}",
        *([f"gres=gpu:{compute.procs}", "cpus-per-task=8"] if compute.device == "cuda" else []),
        f"mem={compute.procs * _gigabytes_of_task(runs[0])}G",
        *([f"time={math.ceil(max(limits) / 60) + 10}"] if max(limits) < math.inf else []),
        "requeue",
        "signal=TERM@120",
    ]
    directives = "\n".join(f"#SBATCH --{option}" for option in options)
    script = _SCRIPT.format(directives=directives, python=shlex.quote(sys.executable), run=place, job=job)
    path = folder / "job.sbatch"
    path.write_text(script, encoding="utf-8")
    return path
