"""Take a DICOM series to its mask in a MONAI Deploy application: clients_deploy.py BUNDLE SERIES MASK.npy"""

import sys
from pathlib import Path

import numpy as np
from monai.deploy.conditions import CountCondition
from monai.deploy.core import AppContext, Application, Image, IOType, Operator, OperatorSpec
from monai.deploy.operators import (
    DICOMDataLoaderOperator,
    DICOMSeriesSelectorOperator,
    DICOMSeriesToVolumeOperator,
    IOMapping,
    MonaiBundleInferenceOperator,
)

BUNDLE, SERIES, MASK = map(Path, sys.argv[1:])


class SaveMask(Operator):
    def setup(self, spec: OperatorSpec) -> None:
        spec.input("mask")

    def compute(self, op_input, op_output, context) -> None:
        np.save(MASK, op_input.receive("mask").asnumpy().T)


class Segmenting(Application):
    def compose(self) -> None:
        loader = DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=SERIES, name="loader")
        selector = DICOMSeriesSelectorOperator(self, name="selector")
        volume = DICOMSeriesToVolumeOperator(self, name="volume")
        bundle = MonaiBundleInferenceOperator(
            self,
            app_context=AppContext({"model": str(BUNDLE)} if BUNDLE.is_file() else {}),
            input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
            output_mapping=[IOMapping("pred", Image, IOType.IN_MEMORY)],
            bundle_path=BUNDLE,
            name="bundle",
        )
        self.add_flow(loader, selector, {("dicom_study_list", "dicom_study_list")})
        self.add_flow(selector, volume, {("study_selected_series_list", "study_selected_series_list")})
        self.add_flow(volume, bundle, {("image", "image")})
        self.add_flow(bundle, SaveMask(self, name="saver"), {("pred", "mask")})


Segmenting().run()
