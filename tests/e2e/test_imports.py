import subprocess
import sys

SCRIPT = """
import sys
from bundle_trainer.optimizations.process import import_quickly
import_quickly()
assert not {"mlflow", "pandas", "matplotlib", "sklearn", "scipy.signal"} & set(sys.modules)

import monai, torch
assert monai.utils.optional_import("pandas")[0] is sys.modules["pandas"]
assert monai.utils.optional_import("pandas.absent")[1] is False
table = sys.modules["pandas"].DataFrame({"age": [61]})
assert monai.data.CSVDataset(table)[0] == {"age": 61}
mask = torch.zeros(1, 1, 9, 9, dtype=torch.bool)
mask[..., 1:4, 1:4] = True
assert monai.metrics.compute_hausdorff_distance(mask, mask.roll(2, -1)).item() == 2

from monai.handlers import mlflow_handler
assert mlflow_handler.mlflow.entities.RunStatus.FINISHED
assert mlflow_handler.MlflowException is sys.modules["mlflow.exceptions"].MlflowException
"""


def test_what_monai_might_use_is_imported_only_when_it_does():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
