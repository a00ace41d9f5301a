"""A `LoadImaged` that reads every format that `bt` checks, and repairs masks as it loads them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import ImageReader
from monai.data.utils import to_affine_nd
from monai.transforms import LoadImaged

from bundle_trainer.data.formats.scans import is_grey, read_image, read_mask
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.label_map import LabelMap
from bundle_trainer.data.names import PICTURES, paths, scan_suffix
from bundle_trainer.errors import InputError
from bundle_trainer.tensors import bare


class LoadScansd(LoadImaged):
    """Load `read` fields with `bt`'s readers, and the other keys as `LoadImaged` does.

    `read` gives each such field the axis for its channels. `channels` is the count that the network takes, so that
    a picture loses its transparency or its three equal colours. The field `label` is a mask: `segments` gives its
    named segments their values, `align` resamples it onto the field `image_key`, and `label_map` holds pairs of old
    and new values.
    """

    def __init__(
        self,
        keys: Sequence[str] | str,
        *,
        read: Mapping[str, int | None] | None = None,
        channels: int | None = None,
        image_key: str = "image",
        label_is_mask: bool = True,
        segments: Mapping[str, int] | None = None,
        align: bool = False,
        label_map: Sequence[Sequence[int]] = (),
        **options: Any,
    ) -> None:
        super().__init__(keys, **options)
        self.read = dict(read or {})
        self.channels = channels
        self.image_key = image_key
        self.label_is_mask = label_is_mask
        self.segments = dict(segments or {})
        self.align = align
        self.label_map = [(old, new) for old, new in label_map]
        self.rows_first = options.get("reverse_indexing") is False

    def __call__(self, data: Mapping[Hashable, Any], reader: ImageReader | None = None) -> dict[Hashable, Any]:
        case = dict(data)
        fields = self.key_iterator(case, self.meta_keys, self.meta_key_postfix)
        for key, meta_key, postfix in sorted(fields, key=lambda field: field[0] == "label"):
            loaded = self._loader(case[key], self._reader(key, case) if key in self.read else reader)
            if self._loader.image_only:
                case[key] = loaded
            else:
                case[key], case[meta_key or f"{key}_{postfix}"] = loaded
            if key == "label" and self.label_map:
                LabelMap(dict(self.label_map)).apply(bare(case[key]))
        return case

    def _reader(self, key: str, case: Mapping[Hashable, Any]) -> "_Loaded":
        files = paths(case[key]) or case[key]
        picture = len(files) == 1 and scan_suffix(files[0]) in PICTURES
        if key == "label" and self.label_is_mask:
            image = self._grid(case.get(self.image_key), picture)
            scan, _ = read_mask(files, image, segments=self.segments, align=self.align)
        else:
            scan = read_image(files)
            if picture and self.channels in (1, 3):
                if self.channels == 1 and not is_grey(scan):
                    raise InputError(f"{files[0]} is in colour but the bundle takes 1 channel. Save it in grey.")
                scan = Scan(scan.array[: self.channels])
        return _Loaded(Scan(scan.array.swapaxes(1, 2)) if picture and self.rows_first else scan, self.read[key])

    def _grid(self, image: Any, picture: bool) -> Scan | None:
        if not hasattr(image, "meta"):
            return read_image(image) if paths(image) else None
        shape = [int(size) for size in image.meta["spatial_shape"]][:: -1 if picture and self.rows_first else 1]
        affine = image.meta.get("original_affine")
        return Scan(np.broadcast_to(0, (1, *shape)), None if affine is None else to_affine_nd(3, np.asarray(affine)))


class _Loaded(ImageReader):
    """Hand a scan to MONAI's loader as a reader would, so that it gets the usual type and metadata."""

    def __init__(self, scan: Scan, channel_axis: int | None) -> None:
        self.scan, self.channel_axis = scan, channel_axis

    def verify_suffix(self, filename: Any) -> bool:
        return True

    def read(self, data: Any, **options: Any) -> Scan:
        return self.scan

    def get_data(self, img: Scan) -> tuple[np.ndarray, dict[str, Any]]:
        meta: dict[str, Any] = {"spatial_shape": np.array(img.shape), "space": "RAS"}
        if img.affine is not None:
            meta |= {"affine": img.affine.copy(), "original_affine": img.affine.copy()}
        if len(img.array) == 1 and self.channel_axis != -1:
            array, meta["original_channel_dim"] = img.array[0], float("nan")
        else:
            array, meta["original_channel_dim"] = (
                np.moveaxis(img.array, 0, self.channel_axis or 0),
                self.channel_axis or 0,
            )
        return np.array(array, array.dtype.newbyteorder("="), order="C"), meta
