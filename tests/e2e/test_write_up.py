import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from support import nested_config, write_bundle

from bundle_trainer import api
from bundle_trainer.model.weights import read_weights
from bundle_trainer.report import phrases, refresh_report
from bundle_trainer.report.methods import Methods, _postprocessing, _sampling, methods_of
from bundle_trainer.report.parts import Part, TrainedParts
from bundle_trainer.report.tables import Cell
from bundle_trainer.report.write_up import WriteUp

NAMES = [r"\input{x} 100% a_b & $c^2$ ~#", "[a](b) *c* _d_ `e` <f> | &amp;", "[1] first", "(x) -- é"]
PAPER = WriteUp(NAMES[1], Methods(NAMES, {"Loss": NAMES[0]}, NAMES), [(NAMES[0], [[Cell(name)] * 2 for name in NAMES])])


def test_the_methods_tell_what_ran_and_not_what_the_bundle_has(tmp_path, scans):
    config = nested_config()
    spacing = {"_target_": "Spacingd", "keys": ["image", "label"], "pixdim": [1, 1, 1.25], "mode": "nearest"}
    unused = {"_target_": "RandFlipd", "keys": ["image", "label"], "_disabled_": True}
    config["train"] |= {"load": [*config["train"]["load"], spacing], "augment": [*config["train"]["augment"], unused]}
    changes = {"train#augment#0#roi_size": "[8,6,4]", "optimizer#_target_": "torch.optim.AdamW"}
    bundle = write_bundle(tmp_path / "bundle", config)
    run = api.train(bundle, data=scans, lr=0.003, batch_size=3, epochs=9, max_iterations=5, set=changes, clip_grad=2)
    text = " ".join(methods_of(run).paragraphs)
    learnt = [each for name, each in read_weights(run.model).items() if name.endswith(("weight", "bias"))]
    for fact in (
        "8 were used for training and 2 for validation.",
        "spacing of 1×1×1.25 mm",
        "augmented with random crops of 8×6×4 and Gaussian noise.",
        "a 3D U-Net (Ronneberger et al., 2015)",
        f"It had {sum(each.numel() for each in learnt):,} parameters",
        "from scratch",
        "The loss was the sum of cross-entropy and the soft Dice loss (Milletari et al., 2016)",
        "AdamW (Loshchilov and Hutter, 2019) with a weight decay of 0.01, at a learning rate of 0.003.",
        "followed cosine annealing (Loshchilov and Hutter, 2016) over 9 epochs",
        "2 epochs (5 iterations)",
        "ended by --max-iterations",
        "The batch size was 3, with inputs of 8×6×4",
        "clipped to a norm of 2",
        f"MONAI {run.record.versions['monai']}",
        "the MONAI bundle Tiny 1.0",
    ):
        assert fact in text
    cited = [entry.split()[0] for entry in methods_of(run).references]
    assert cited == ["Cardoso", "Loshchilov", "Loshchilov", "Milletari", "Paszke", "Ronneberger"]
    assert "DiceCELoss" in run.report.read_text()
    for suffix in (".md", ".tex"):
        assert f"{run.record.best.value:.3f}" in run.report.with_suffix(suffix).read_text()


def test_the_methods_leave_out_what_was_switched_off(nested, scans):
    changes = {"train#handlers#0#_disabled_": True, "train#augment#1#prob": 0}
    text = api.train(nested, data=scans, epochs=1, set=changes).report.with_suffix(".md").read_text()
    assert "RandSpatialCrop" in text and "CosineAnnealing" not in text and "GaussianNoise" not in text


def test_a_damaged_config_costs_the_methods_only_when_a_report_is_asked_for(nested, scans):
    run = api.train(nested, data=scans, epochs=1)
    run.config_file.write_text("{}")
    refresh_report(run)
    assert "DiceCELoss" in run.report.read_text()
    page = api.report(run).read_text()
    assert "DiceCELoss" not in page and f"{run.record.best.value:.3f}" in page


def test_a_planned_bundle_is_put_into_words(scans, heard):
    changes = {"warped": 0.4, "rotation": 0.5236, "zoom": 0.25, "mirror_axes": [0, 2], "contrast": 0}
    run = api.train(data=scans, max_iterations=1, set=changes, on_event=heard)
    text = " ".join(methods_of(run).paragraphs)
    assert not re.search("DiceCE|LambdaLR|UNet|passed through|Scale[A-Z]", text)
    assert all(words in text for words in ("U-Net (Ronneberger", "Muon (Jordan", "iterations and a linear decay"))
    reason = "as deep as the patch allows"
    assert "Network: 3D U-Net" in heard.text and reason not in heard.text and reason in run.report.read_text()
    assert "(overruled by --set mirror_axes)" in heard.text
    assert "40% of the samples were rotated by up to 30 degrees and scaled by a factor of up to 1.25." in text
    assert "along 2 of their axes" in text and "brightness" not in text


def stock(name, **arguments):
    return Part(name, arguments, name, name)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([stock("DiceCELoss", lambda_dice=0)], "cross-entropy"),
        ([stock("DiceFocalLoss", lambda_dice=0, gamma=0.0, sigmoid=True)], "binary cross-entropy"),
        (
            [stock("DiceLoss", jaccard=True, include_background=False)],
            "the soft Jaccard loss over the foreground classes",
        ),
        ([stock("CrossEntropyLoss", weight="torch.tensor(@weights)")], "cross-entropy"),
        ([stock("DeepSupervisionLoss"), stock("L1Loss")], "the mean absolute error, under deep supervision"),
        ([Part("DiceLoss", {}, "DiceLoss", "scripts.losses.DiceLoss")], "DiceLoss"),
    ],
)
def test_a_loss_is_told_by_its_arguments_and_a_namesake_only_by_its_name(parts, words):
    assert phrases.loss(parts) == words


def test_a_planned_encoder_is_told_with_its_slices():
    given = {"widths": [16, 48], "slice_axis": 0, "neighbours": 1}
    assert phrases.network(
        Part("ResNetPyramid", given, "ResNetPyramid", "scripts.pyramid.ResNetPyramid", "network")
    ) == (
        "a 2D ResNet encoder (He et al., 2015) with a feature pyramid of 16, 48 channels as its decoder, "
        "applied to each slice together with 1 on either side"
    )


def test_a_spacing_that_keeps_the_slices_is_told_as_in_plane():
    told = phrases.preprocessing([stock("Spacing", pixdim=[1.5, 1.5, -1])], "mm")
    assert list(told) == ["resampled to an in-plane spacing of 1.5×1.5 mm"]


def test_text_stays_text_in_markdown():
    tokens = MarkdownIt().enable("table").parse(PAPER.markdown())
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text", "strong_open", "strong_close"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert all(texts.count(name) >= 4 for name in NAMES)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_text_stays_text_in_latex(tmp_path):
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,adjustbox}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}" + f"\n{PAPER.latex()}" + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], text=True)
    assert all(text.count(name) >= 4 for name in NAMES)


def test_latex_gets_no_command_from_a_name():
    assert r"\textbackslash{}input\{x\} 100\% a\_b \& \$c\textasciicircum{}2\$" in PAPER.latex()
    assert "\n{[}1{]} first &" in PAPER.latex()


def test_the_methods_tell_what_spares_a_channel_or_a_scan_and_which_objects_are_dropped():
    scaling = Part("Scale", {"rules": [{}, {"fixed": True}]}, "Scale", role="intensity")
    sizes = {"pixdim": [2, 2, -1], "min_pixdim": [1.6, 1.6, 0.8], "max_pixdim": [2.5, 2.5, 1.25]}
    scaled, resampled = phrases.preprocessing([scaling, Part("Spacingd", sizes, "Spacing", "Spacingd")], "mm")
    assert "foreground in channel 1, left unscaled" in scaled and scaled.endswith("in channel 2")
    assert "kept its own spacing if that was between 1.6×1.6 and 2.5×2.5 mm" in resampled

    def told(fixed):
        given = {"warped": 0, "rotation": 0, "zoom": 0, "mirror_axes": [], "contrast": 0.2, "fixed": fixed}
        varying = Part("Augmentation", given, "Augmentation", role="augmentation")
        limits = {"least_voxels": 9, "least_confidence": 0.75}
        separating = Part("SeparateObjectsd", limits, "SeparateObjects", role="postprocessing")
        parts = TrainedParts([], [scaling], [varying], [], [], [], [], [separating])
        return " ".join([*_sampling(parts, False), *_postprocessing(parts)])

    assert "some samples, except in channel 2." in told([1]) and "Gamma" not in told([0, 1])
    assert "fewer than 9 voxels or a mean probability below 0.75 were dropped" in told([])
