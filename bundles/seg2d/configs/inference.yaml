# Writes a mask for each picture in dataset_dir, as a PNG of the same size.
imports:
  - $import pathlib

bundle_root: .
dataset_dir: $@bundle_root + '/data/img'
output_dir: $@bundle_root + '/eval'

in_channels: 1
num_classes: 2
image_size: [160, 160]
device: $torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')

datalist: $sorted(str(path) for path in pathlib.Path(@dataset_dir).glob('[!.]*.*'))

network_def:
  _target_: DynUNet
  spatial_dims: 2
  in_channels: "@in_channels"
  out_channels: "@num_classes"
  filters: [8, 16, 32, 64, 96]
  kernel_size: [3, 3, 3, 3, 3]
  strides: [1, 2, 2, 2, 2]
  upsample_kernel_size: [2, 2, 2, 2]
  norm_name: batch
network: $@network_def.to(@device)

normalize: {_target_: NormalizeIntensity, channel_wise: true}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image}
    - {_target_: EnsureChannelFirstd, keys: image}
    - {_target_: Resized, keys: image, spatial_size: "@image_size", mode: bilinear}
    # Not NormalizeIntensityd, which Invertd would undo on the prediction.
    - _target_: Lambdad
      keys: image
      func: "$lambda image: monai.data.MetaTensor(@normalize(image.as_tensor())).copy_meta_from(image)"
dataset:
  _target_: Dataset
  data: "$[{'image': path} for path in @datalist]"
  transform: "@preprocessing"
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 1
inferer:
  _target_: SimpleInferer
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Invertd, keys: pred, transform: "@preprocessing", orig_keys: image, nearest_interp: false}
    - {_target_: AsDiscreted, keys: pred, argmax: true}
    - _target_: SaveImaged
      keys: pred
      output_dir: "@output_dir"
      output_postfix: seg
      output_ext: .png
      output_dtype: uint8
      separate_folder: false
handlers:
  - _target_: CheckpointLoader
    load_path: $@bundle_root + '/models/model.pt'
    load_dict: {model: "@network"}
    map_location: "@device"
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  network: "@network"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"

run:
  - $@evaluator.run()
