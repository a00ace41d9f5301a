# Writes a mask for each NIfTI file in dataset_dir, on that file's own grid.
imports:
  - $import pathlib

bundle_root: .
dataset_dir: $@bundle_root + '/data/imagesTs'
output_dir: $@bundle_root + '/eval'

in_channels: 1
num_classes: 3
patch_size: [32, 48, 32]
device: $torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')

datalist: $sorted(str(path) for path in pathlib.Path(@dataset_dir).glob('[!.]*.nii*'))

network_def:
  _target_: DynUNet
  spatial_dims: 3
  in_channels: "@in_channels"
  out_channels: "@num_classes"
  filters: [8, 24, 48, 96]
  kernel_size: [3, 3, 3, 3]
  strides: [1, 2, 2, 2]
  upsample_kernel_size: [2, 2, 2]
  norm_name: batch
network: $@network_def.to(@device)

normalize: {_target_: NormalizeIntensity, channel_wise: true}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image}
    - {_target_: EnsureChannelFirstd, keys: image}
    - {_target_: Orientationd, keys: image, axcodes: RAS}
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
  _target_: SlidingWindowInferer
  roi_size: "@patch_size"
  sw_batch_size: 4
  overlap: 0.25
  mode: gaussian
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Invertd, keys: pred, transform: "@preprocessing", orig_keys: image, nearest_interp: false}
    - {_target_: AsDiscreted, keys: pred, argmax: true}
    - _target_: SaveImaged
      keys: pred
      output_dir: "@output_dir"
      output_postfix: seg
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
