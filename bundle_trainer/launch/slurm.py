"""Write the `sbatch` script that trains a planned run, and resumes it whenever Slurm takes the nodes away."""

import math
import re
import shlex
import sys
from pathlib import Path

from bundle_trainer.runs import Run

_SCRIPT = """\
#!/bin/bash
# Options given to sbatch override these, for example: sbatch --partition=gpu --mem=64G job.sbatch
{directives}

# One task for each device. `bt resume` starts a planned run and continues a broken one.
srun --kill-on-bad-exit=1 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" {python} -m bundle_trainer resume {folder}
status=$?

# 143: the time was nearly up, and the run has saved and stopped. After a pre-emption Slurm requeues by itself.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def write_script(run: Run) -> Path:
    record = run.record
    compute, limit = record.compute, record.settings.time_limit
    # Slurm splits a directive at spaces and expands % in a file name, and offers no escape for quotes or backslashes.
    log = f"{run.folder}/slurm-".replace("%", "%%") if re.fullmatch(r"""[^"\\\n]*""", str(run.folder)) else "slurm-"
    options = [
        "job-name=" + re.sub(r"[^\w.-]", "_", run.folder.name, flags=re.ASCII),
        f'output="{log}%j.out"',
        "open-mode=append",
        f"nodes={compute.nodes}",
        f"ntasks-per-node={compute.procs}",
        *([f"gres=gpu:{compute.procs}", "cpus-per-task=8"] if compute.device == "cuda" else []),
        *([f"time={math.ceil(limit / 60) + 10}"] if limit else []),
        "requeue",
        "signal=TERM@120",
    ]
    script = _SCRIPT.format(
        directives="\n".join(f"#SBATCH --{option}" for option in options),
        python=shlex.quote(sys.executable),
        folder=shlex.quote(str(run.folder)),
    )
    path = run.folder / "job.sbatch"
    path.write_text(script, encoding="utf-8")
    return path
