# Writes predictions.csv, with the number of the class of each picture in dataset_dir.
imports:
  - $import pathlib

bundle_root: .
dataset_dir: $@bundle_root + '/data/test'
output_dir: $@bundle_root + '/eval'

in_channels: 1
num_classes: 6
image_size: [64, 64]
device: $torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')

datalist: $sorted(str(path) for path in pathlib.Path(@dataset_dir).rglob('[!.]*') if path.is_file())

network_def:
  _target_: DenseNet
  spatial_dims: 2
  in_channels: "@in_channels"
  out_channels: "@num_classes"
  init_features: 24
  growth_rate: 16
  block_config: [2, 2, 2]
network: $@network_def.to(@device)

preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image}
    - {_target_: EnsureChannelFirstd, keys: image}
    - {_target_: Resized, keys: image, spatial_size: "@image_size"}
    - {_target_: ScaleIntensityd, keys: image}
dataset:
  _target_: Dataset
  data: "$[{'image': path} for path in @datalist]"
  transform: "@preprocessing"
inferer: {_target_: SimpleInferer}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: AsDiscreted, keys: pred, argmax: true}
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: {_target_: DataLoader, dataset: "@dataset", batch_size: 16}
  network: "@network"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers:
    - _target_: CheckpointLoader
      load_path: $@bundle_root + '/models/model.pt'
      load_dict: {model: "@network"}
      map_location: "@device"
    - _target_: ClassificationSaver
      output_dir: "@output_dir"
      batch_transform: "$lambda batch: [item['image'].meta for item in batch]"
      output_transform: $monai.handlers.from_engine('pred')

run:
  - $@evaluator.run()
