"""A bundle whose network has two inputs and two outputs."""

from support import AUGMENT, LOAD, nested_config, overlay, write_bundle

SCRIPTS = """
import torch
from monai.losses import DiceCELoss

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv3d(2, 4, 3, padding=1), torch.nn.BatchNorm3d(4), torch.nn.ReLU())
        self.mask, self.edge = torch.nn.Conv3d(4, 2, 1), torch.nn.Conv3d(4, 1, 1)
        self.register_buffer("had_prior", torch.tensor(False))

    def forward(self, image, prior=None):
        self.had_prior.fill_(prior is not None)
        features = self.body(torch.cat([image, image if prior is None else prior], 1))
        return self.mask(features), self.edge(features)

class Named(Net):
    def forward(self, image):
        return dict(zip(("mask", "edge"), super().forward(image)))

class Loss:
    def __call__(self, mask, edge, label, true_edge):
        return DiceCELoss(to_onehot_y=True, softmax=True)(mask, label) + torch.nn.functional.mse_loss(edge, true_edge)
"""
ROUTES = {"inputs": "image,prior", "outputs": "0,1", "truth": "label,edge"}


def write_two_heads(root):
    config = nested_config() | {"network_def": {"_target_": "scripts.Net"}, "loss": {"_target_": "scripts.Loss"}}
    config["train"]["load"] = [
        *LOAD,
        {"_target_": "CopyItemsd", "keys": ["label", "image"], "names": ["prior", "edge"]},
    ]
    config["train"]["augment"] = [AUGMENT[0] | {"keys": ["image", "label", "prior", "edge"]}, AUGMENT[1]]
    return write_bundle(root, config, scripts=SCRIPTS, multi_gpu=overlay())
