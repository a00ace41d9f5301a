import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import nested_config, write_bundle

ROOT = Path(__file__).parents[2]


def example(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / "automation.md").read_text(), re.S)[1]


def shell(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(command, env=os.environ | {"PATH": path} | variables, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path, scans):
    write_bundle(tmp_path / "bundle", nested_config())
    (tmp_path / "scans").symlink_to(scans.parent)
    return tmp_path


@pytest.mark.long
def test_the_makefile_of_the_docs_exports_only_a_model_that_is_good_enough(project):
    (project / "Makefile").write_text(example("make"))
    refused = shell("make", "EPOCHS=2", "MIN_DICE=0.999")
    assert "Error 3" in refused.stderr and not (project / "release").exists()
    passed = shell("make", "MIN_DICE=0.05")
    assert passed.returncode == 0 and (project / "release" / "models" / "model.pt").exists(), passed.stderr


def test_the_ci_script_of_the_docs_fails_on_a_poor_model(project):
    done = shell("sh", "-c", example("sh"), LIMIT="1s", MIN_DICE="0.999")
    assert done.returncode == 3 and "too poor" in done.stdout, done.stderr
    assert json.loads((project / "result.json").read_text())["status"] == "finished"


@pytest.mark.parametrize(("typed", "offered"), [("bt tr", "train"), ("bt train b --epo", "--epochs")])
def test_bash_completes_commands_and_options(project, typed, offered):
    script = f"""
        eval "$(_BT_COMPLETE=source_bash bt)"
        COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}
        _bt_completion bt; echo "${{COMPREPLY[@]}}"
    """
    assert shell("bash", "-c", script).stdout.split() == [offered]


def test_the_options_reference_is_what_help_says():
    script = runpy.run_path(str(ROOT / "scripts" / "options.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `make docs`."
