"""Transforms that MONAI has removed, for the scripts that still import them. An export carries a copy of this file."""

from monai.config import KeysCollection
from monai.transforms import EnsureChannelFirst, EnsureChannelFirstd, SplitDim, SplitDimd


class AddChannel(EnsureChannelFirst):
    def __init__(self) -> None:
        super().__init__(channel_dim="no_channel")


class AddChanneld(EnsureChannelFirstd):
    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys=allow_missing_keys, channel_dim="no_channel")


class AsChannelFirst(EnsureChannelFirst):
    def __init__(self, channel_dim: int = -1) -> None:
        super().__init__(channel_dim=channel_dim)


class AsChannelFirstd(EnsureChannelFirstd):
    def __init__(self, keys: KeysCollection, channel_dim: int = -1, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys=allow_missing_keys, channel_dim=channel_dim)


class SplitChannel(SplitDim):
    def __init__(self, channel_dim: int = 0) -> None:
        super().__init__(channel_dim, update_meta=False)


class SplitChanneld(SplitDimd):
    def __init__(
        self,
        keys: KeysCollection,
        output_postfixes: list[str] | None = None,
        channel_dim: int = 0,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, output_postfixes, channel_dim, update_meta=False, allow_missing_keys=allow_missing_keys)


AddChannelD = AddChannelDict = AddChanneld
AsChannelFirstD = AsChannelFirstDict = AsChannelFirstd
SplitChannelD = SplitChannelDict = SplitChanneld
