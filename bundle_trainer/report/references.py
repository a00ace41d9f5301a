"""The works that a methods section may cite."""

from enum import Enum


class Work(Enum):
    """Each has its authors, year, title and place of publication. In a sentence, it stands for its citation."""

    ADAM = "Kingma and Ba", 2014, "Adam: A method for stochastic optimization", "arXiv:1412.6980"
    ADAMW = "Loshchilov and Hutter", 2019, "Decoupled weight decay regularization", "ICLR"
    ATTENTION_UNET = (
        "Oktay et al.",
        2018,
        "Attention U-Net: Learning where to look for the pancreas",
        "arXiv:1804.03999",
    )
    BOUNDARY_LOSS = "Kervadec et al.", 2019, "Boundary loss for highly unbalanced segmentation", "MIDL"
    COPY_PASTE = "Bai et al.", 2023, "Bidirectional copy-paste for semi-supervised medical image segmentation", "CVPR"
    COSINE = "Loshchilov and Hutter", 2016, "SGDR: Stochastic gradient descent with warm restarts", "arXiv:1608.03983"
    DENSENET = "Huang et al.", 2017, "Densely connected convolutional networks", "CVPR"
    DICE = (
        "Milletari et al.",
        2016,
        "V-Net: Fully convolutional neural networks for volumetric medical image segmentation",
        "3DV",
    )
    EFFICIENTNET = (
        "Tan and Le",
        2019,
        "EfficientNet: Rethinking model scaling for convolutional neural networks",
        "ICML",
    )
    FOCAL = "Lin et al.", 2017, "Focal loss for dense object detection", "ICCV"
    GATED_CRF = (
        "Obukhov et al.",
        2019,
        "Gated CRF loss for weakly supervised semantic image segmentation",
        "arXiv:1906.04651",
    )
    GENERALISED_DICE = (
        "Sudre et al.",
        2017,
        "Generalised Dice overlap as a deep learning loss function for highly unbalanced segmentations",
        "DLMIA",
    )
    GIN = (
        "Ouyang et al.",
        2021,
        "Causality-inspired single-source domain generalization for medical image segmentation",
        "arXiv:2111.12525",
    )
    MARGINAL_LOSS = (
        "Shi et al.",
        2021,
        "Marginal loss and exclusion loss for partially supervised multi-organ segmentation",
        "Medical Image Analysis 70",
    )
    MEAN_TEACHER = (
        "Tarvainen and Valpola",
        2017,
        "Mean teachers are better role models: "
        "Weight-averaged consistency targets improve semi-supervised deep learning results",
        "NeurIPS",
    )
    MONAI = (
        "Cardoso et al.",
        2022,
        "MONAI: An open-source framework for deep learning in healthcare",
        "arXiv:2211.02701",
    )
    MUON = (
        "Jordan et al.",
        2024,
        "Muon: An optimizer for hidden layers in neural networks",
        "kellerjordan.github.io/posts/muon",
    )
    NNUNET = (
        "Isensee et al.",
        2021,
        "nnU-Net: a self-configuring method for deep learning-based biomedical image segmentation",
        "Nature Methods 18",
    )
    OPTUNA = "Akiba et al.", 2019, "Optuna: A next-generation hyperparameter optimization framework", "KDD"
    PYTORCH = "Paszke et al.", 2019, "PyTorch: An imperative style, high-performance deep learning library", "NeurIPS"
    RESNET = "He et al.", 2015, "Deep residual learning for image recognition", "arXiv:1512.03385"
    SEGRESNET = (
        "Myronenko",
        2018,
        "3D MRI brain tumor segmentation using autoencoder regularization",
        "arXiv:1810.11654",
    )
    SWIN_UNETR = (
        "Hatamizadeh et al.",
        2022,
        "Swin UNETR: Swin transformers for semantic segmentation of brain tumors in MRI images",
        "arXiv:2201.01266",
    )
    TVERSKY = (
        "Salehi et al.",
        2017,
        "Tversky loss function for image segmentation using 3D fully convolutional deep networks",
        "arXiv:1706.05721",
    )
    UNET = "Ronneberger et al.", 2015, "U-Net: Convolutional networks for biomedical image segmentation", "MICCAI"
    UNETR = "Hatamizadeh et al.", 2021, "UNETR: Transformers for 3D medical image segmentation", "arXiv:2103.10504"

    def __str__(self) -> str:
        return f"({self.value[0]}, {self.value[1]})"


def references_in(text: str) -> list[str]:
    """Return an entry for each work that the text cites, by author."""
    cited = sorted(work.value for work in Work if str(work) in text)
    return [f"{authors.rstrip('.')}. {title}. {place}, {year}." for authors, year, title, place in cited]
