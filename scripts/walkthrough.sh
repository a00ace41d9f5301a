#!/bin/sh
# The fine-tuning in docs/walkthrough.md. Usage: scripts/walkthrough.sh HIPPOCAMPUS_FOLDER NEW_FOLDER
set -eu
data=$(cd "$1" && pwd)
mkdir "$2"
cd "$2"
ln -s "$data" hippocampus

# Three lists without a case in common. Files 2n-1 and 2n are kept together, in case they are one person's two sides.
python - <<'END'
import json, pathlib, random, re
source = json.loads(pathlib.Path("hippocampus/dataset.json").read_text())
pairs = {}
for case in sorted(source["training"], key=lambda case: case["image"]):
    number = int(re.search(r"\d+", case["image"])[0])
    pairs.setdefault((number + 1) // 2, []).append({key: "hippocampus" + path[1:] for key, path in case.items()})
whole = [pair for pair in pairs.values() if len(pair) == 2]
random.Random(0).shuffle(whole)
for name, part in {"first": whole[:30], "twenty": whole[30:40], "unseen": whole[40:60]}.items():
    cases = [case | {"patient": pair[0]["image"]} for pair in part for case in pair]
    pathlib.Path(f"{name}.json").write_text(json.dumps({"labels": source["labels"], "training": cases}))
END

set -x
bt new seg3d starter
bt train starter --data first.json --label-map 2=1 --classes hippocampus --epochs 10 --out runs/whole
bt export runs/whole whole

bt train whole --data twenty.json --classes auto --epochs 12 --out runs/tuned
bt train whole --data twenty.json --classes auto --epochs 12 --no-pretrained --out runs/scratch
bt runs

bt evaluate runs/tuned --data unseen.json
bt evaluate runs/scratch --data unseen.json

mkdir new
cp hippocampus/imagesTs/hippocampus_00[259].nii.gz new/
bt predict runs/tuned new --out masks
bt export runs/tuned parts --torchscript --onnx
