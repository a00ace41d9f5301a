# Segments 2D slices. Every value at the top can be changed here, or with `bt train --set ID=VALUE`.
imports:
  - $import os
  - $import pathlib

bundle_root: .
ckpt_dir: $@bundle_root + '/models'
output_dir: $@bundle_root + '/eval'
# Stock MONAI reads the folders img and gt, with equal file names, from here. `bt train --data` takes its place.
dataset_dir: $@bundle_root + '/data'

in_channels: 1
num_classes: 2  # with the background
# Slices are resized, not cropped: the surroundings tell a structure from its look-alikes. Each a multiple of 16.
image_size: [160, 160]
epochs: 60
val_interval: 1
batch_size: 4
learning_rate: 0.005
num_workers: 2
device: $torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')

images: $sorted(pathlib.Path(@dataset_dir, 'img').glob('[!.]*'))
datalist: "$[{'image': str(path), 'label': os.path.join(@dataset_dir, 'gt', path.name)} for path in @images]"
# Slices are drawn one by one here. `bt train --group-by` keeps each patient on one side.
partitions: $monai.data.partition_dataset(@datalist, ratios=[4, 1], shuffle=True, seed=0)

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

loss:
  _target_: DiceCELoss
  to_onehot_y: true
  softmax: true
  include_background: false
  batch: true

optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"

# A short warm-up, then a straight line down to zero at the last step.
total_steps: $@epochs * len(@train#dataloader)
lr_scheduler:
  _target_: torch.optim.lr_scheduler.LambdaLR
  optimizer: "@optimizer"
  lr_lambda: "$lambda step: min(1, (step + 1) / min(50, @total_steps)) * max(0, 1 - step / @total_steps)"

load:
  - {_target_: LoadImaged, keys: [image, label]}
  - {_target_: EnsureChannelFirstd, keys: [image, label]}
  - {_target_: Resized, keys: [image, label], spatial_size: "@image_size", mode: [bilinear, nearest-exact]}
  # MRI has no fixed scale, so each slice is standardised by itself.
  - {_target_: NormalizeIntensityd, keys: image, channel_wise: true}

augment:
  - _target_: RandAffined
    keys: [image, label]
    mode: [bilinear, nearest]
    prob: 0.8
    rotate_range: 0.35
    scale_range: [0.2, 0.2]
    translate_range: [10, 10]
    padding_mode: zeros
    spatial_size: "@image_size"
    cache_grid: true
  - {_target_: RandAdjustContrastd, keys: image, gamma: [0.7, 1.5], retain_stats: true, prob: 0.3}
  - {_target_: RandScaleIntensityd, keys: image, factors: 0.25, prob: 1.0}
  - {_target_: RandShiftIntensityd, keys: image, offsets: 0.2, prob: 1.0}

train:
  preprocessing:
    _target_: Compose
    transforms: $@load + @augment
  dataset:
    _target_: CacheDataset
    data: $@partitions[0]
    transform: "@train#preprocessing"
  dataloader:
    _target_: DataLoader
    dataset: "@train#dataset"
    batch_size: "@batch_size"
    shuffle: true
    num_workers: "@num_workers"
  inferer:
    _target_: SimpleInferer
  handlers:
    - {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", epoch_level: false, print_lr: false}
    - {_target_: ValidationHandler, validator: "@validate#evaluator", interval: "@val_interval"}
    - _target_: StatsHandler
      tag_name: train_loss
      output_transform: $monai.handlers.from_engine(['loss'], first=True)
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@epochs"
    train_data_loader: "@train#dataloader"
    network: "@network"
    loss_function: "@loss"
    optimizer: "@optimizer"
    inferer: "@train#inferer"
    train_handlers: "@train#handlers"

validate:
  preprocessing:
    _target_: Compose
    transforms: "@load"
  dataset:
    _target_: CacheDataset
    data: $@partitions[1]
    transform: "@validate#preprocessing"
  dataloader:
    _target_: DataLoader
    dataset: "@validate#dataset"
    batch_size: "@batch_size"
    num_workers: "@num_workers"
  inferer:
    _target_: SimpleInferer
  postprocessing:
    _target_: Compose
    transforms:
      - {_target_: AsDiscreted, keys: [pred, label], argmax: [true, false], to_onehot: "@num_classes"}
  # With --group-by, `bt` makes this the 3D Dice of each patient.
  key_metric:
    val_mean_dice:
      _target_: MeanDice
      include_background: false
      output_transform: $monai.handlers.from_engine(['pred', 'label'])
  handlers:
    - {_target_: StatsHandler, iteration_log: false}
    - _target_: CheckpointSaver
      save_dir: "@ckpt_dir"
      save_dict: {model: "@network"}
      save_key_metric: true
      key_metric_filename: model.pt
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate#dataloader"
    network: "@network"
    inferer: "@validate#inferer"
    postprocessing: "@validate#postprocessing"
    key_val_metric: "@validate#key_metric"
    val_handlers: "@validate#handlers"

initialize:
  - $monai.utils.set_determinism(seed=0)
run:
  - $@train#trainer.run()
