"""`bt get` and `--weights hf:`, against a stand-in for the hosts on loopback."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch
from monai.bundle import ConfigParser
from monai.networks.nets import ResNet
from support import bt, nested_config, network, snapshot, write_bundle
from whole_image_files import write_table

from bundle_trainer import api
from bundle_trainer.errors import InputError

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folders below `server.root` as the Hub's repositories, and any file there by its path."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts, root = self.path.partition("?")[0].strip("/").split("/"), self.server.root
        if parts[0] == "api":
            home = root.joinpath(*parts[2:4])
            names = [str(file.relative_to(home)) for file in home.rglob("*") if file.is_file()]
            listed = [
                {"type": "file", "path": name, "size": (home / name).stat().st_size, "oid": name} for name in names
            ]
            about = {"id": "/".join(parts[2:4]), "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
            return self.answer(json.dumps(listed if "tree" in parts else about).encode() if names else None, home)
        file = root.joinpath(*parts[:2], *parts[4:])
        return self.answer(file.read_bytes() if file.is_file() else None, root.joinpath(*parts[:2]))

    def answer(self, content, home):
        is_refused = self.command == "GET" and self.path.endswith(self.server.refused)
        self.send_response(404 if content is None else 403 if is_refused else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if home.is_dir() else "RepoNotFound")
        content = content or b""
        headers = {"Content-Length": len(content), "ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.refused, server.address = tmp_path / "hub", (), f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": server.address, "HF_HOME": tmp_path / "hf", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def publish(folder):
    write_bundle(folder, nested_config())
    (folder / "large_files.yml").write_text(
        "large_files:\n  - {path: models/model.pt, url: 'https://example.org/w.pt'}\n"
    )
    (folder / "models").mkdir()
    torch.save(ConfigParser({"net": network()}).get_parsed_content("net").state_dict(), folder / "models" / "model.pt")
    return folder


def contents(folder):
    return {path.relative_to(folder): digest for path, digest in snapshot(folder).items()}


@pytest.mark.long
def test_a_bundle_arrives_whole_by_its_name_or_from_a_zip(hub):
    bundle = publish(hub.root / "MONAI" / "boxes")
    bt("get", "boxes", "by_name")
    shutil.make_archive(str(hub.root / "boxes_v1"), "zip", bundle.parent, "boxes")
    bt("get", f"{hub.address}/boxes_v1.zip", "zipped")
    assert contents("by_name") == contents("zipped") == contents(bundle)


@pytest.mark.long
def test_a_version_that_the_hub_lacks_comes_from_monais_earlier_host(hub):
    bundle = publish(Path("made", "boxes"))
    archive = hub.root / "old" / "host" / "0.1.0" / "files" / "boxes_v0.1.0"
    shutil.make_archive(str(archive), "zip", bundle.parent, "boxes")
    program = (
        f"import sys, monai.bundle.scripts as s; s.MONAI_HOSTING_BASE_URL = '{hub.address}/old/host'\n"
        "from bundle_trainer import api; api.get('boxes', sys.argv[1], version=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, "0.1.0"], check=True)
    assert contents("0.1.0") == contents(bundle)
    failed = subprocess.run([sys.executable, "-c", program, "9.9.9"], capture_output=True, text=True, check=False)
    assert "Correct the name or --version" in failed.stderr


@pytest.mark.long
def test_a_download_that_fails_leaves_nothing(hub):
    publish(hub.root / "MONAI" / "boxes")
    Path("here").mkdir()
    assert "was not found" in bt("get", "nosuch", "here/b", code=2).stderr
    hub.refused = "model.pt"
    assert "could not be fetched" in bt("get", "boxes", "here/b", code=1).stderr
    assert "offline" in bt("get", "boxes", "here/b", code=1, env={"HF_HUB_OFFLINE": "1"}).stderr
    assert not list(Path("here").iterdir())


def test_training_names_the_command_that_gets_listed_weights(scans, heard):
    bundle = publish(Path("boxes").absolute())
    (bundle / "models" / "model.pt").unlink()
    api.train(bundle, data=scans, epochs=1, on_event=heard)
    assert "models/model.pt (https://example.org/w.pt), which it lacks" in heard.text and "bt get NAME" in heard.text


def test_a_loader_without_its_file_stops_unless_told_to_start_from_scratch(scans, heard):
    config = nested_config()
    loader = {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
    config["train"]["handlers"].append(loader | {"load_dict": {"model": "@network"}})
    bundle = write_bundle(Path("boxes").absolute(), config)
    with pytest.raises(InputError, match=r"CheckpointLoader reads .*model\.pt, which is missing"):
        api.train(bundle, data=scans, epochs=1, on_event=heard)
    assert "scratch" not in heard.text
    assert api.train(bundle, data=scans, epochs=1, pretrained=False).model.exists()


def test_a_planned_network_starts_from_a_resnet_on_the_hub(hub):
    layout = {"conv1_t_stride": 2, "feed_forward": False, "bias_downsample": False}
    original = ResNet("basic", [1, 1, 1, 1], [64, 128, 256, 512], spatial_dims=2, **layout).eval()
    (hub.root / "lab" / "net").mkdir(parents=True)
    state = {**original.state_dict(), "fc.weight": torch.zeros(1000, 512)}
    safetensors.torch.save_file(state, hub.root / "lab" / "net" / "model.safetensors")
    options = (
        "--data",
        write_table("scans", count=12),
        "--labels",
        "kind",
        "--epochs",
        1,
        "--set",
        "steps_per_epoch=2",
    )
    assert "has no other.pt" in bt("train", *options, "--weights", "hf:lab/net/other.pt", code=2).stderr
    bt("train", *options, "--weights", "hf:lab/net", "--set", "learning_rate=0", "--out", "run")
    trained = torch.load("run/models/model.pt")
    assert all(torch.equal(trained[name], value) for name, value in original.named_parameters())
