#!/bin/sh
# The study in docs/walkthrough.md. Usage: scripts/study.sh ACDC_LIST NEW_FOLDER
set -eu
cases=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
mkdir "$2"
cd "$2"
set -x

bt new auto planned --data "$cases" --fold 0 --time-limit 75s
bt sweep planned --data "$cases" --fold 0 --epochs 20 --procs 2 --vary lr=0.001,0.002,0.004,0.008 --out sweep
rate=$(python -c 'import json; print(json.load(open("sweep/sweep.json"))["best"]["values"]["lr"])')

bt train planned --data "$cases" --folds 5 --time-limit 75s --lr "$rate" --out cv
bt evaluate cv --choose-postprocessing

bt new seg3d seg3d
bt train seg3d --data "$cases" --folds 5 --time-limit 75s --classes auto --adapt --set val_interval=100 --out baseline
bt compare baseline cv

bt export cv heart
mkdir DATA
cp "$(dirname "$cases")"/001/001_E[DS].nii DATA/
bt predict cv DATA --out masks
cd heart
python -m monai.bundle run --config_file configs/inference.yaml --dataset_dir ../DATA --output_dir ../stock_masks
