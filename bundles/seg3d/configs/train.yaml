# Segments small 3D volumes. Every value at the top can be changed here, or with `bt train --set ID=VALUE`.
imports:
  - $import os

bundle_root: .
ckpt_dir: $@bundle_root + '/models'
output_dir: $@bundle_root + '/eval'
# Stock MONAI reads a Decathlon folder from here. `bt train --data` takes its place.
dataset_dir: $@bundle_root + '/data'

in_channels: 1
num_classes: 3  # with the background
patch_size: [32, 48, 32]  # each a multiple of 8
epochs: 40
val_interval: $min(5, max(1, @epochs // 8))  # --patience counts validations, not epochs
batch_size: 2
learning_rate: 0.006
num_workers: 2
device: $torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')

datalist: $monai.data.load_decathlon_datalist(os.path.join(@dataset_dir, 'dataset.json'))
partitions: $monai.data.partition_dataset(@datalist, ratios=[4, 1], shuffle=True, seed=0)

network_def:
  _target_: DynUNet
  spatial_dims: 3
  in_channels: "@in_channels"
  out_channels: "@num_classes"
  # Sized for a CPU. On a GPU, or for many classes, try [32, 64, 128, 256], here and in inference.yaml.
  filters: [8, 24, 48, 96]
  kernel_size: [3, 3, 3, 3]
  strides: [1, 2, 2, 2]
  upsample_kernel_size: [2, 2, 2]
  norm_name: batch
network: $@network_def.to(@device)

loss:
  _target_: DiceCELoss
  to_onehot_y: true
  softmax: true
  include_background: false
  batch: true

optimizer:
  _target_: scripts.muon.Muon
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
  - {_target_: Orientationd, keys: [image, label], axcodes: RAS}
  # MRI has no fixed scale, so each scan is standardised by itself.
  - {_target_: NormalizeIntensityd, keys: image, channel_wise: true}

augment:
  - {_target_: SpatialPadd, keys: [image, label], spatial_size: "@patch_size"}
  - {_target_: RandSpatialCropd, keys: [image, label], roi_size: "@patch_size"}
  - _target_: RandAffined
    keys: [image, label]
    mode: [bilinear, nearest]
    padding_mode: zeros
    rotate_range: [0.2, 0.2, 0.2]
    scale_range: [0.12, 0.12, 0.12]
    spatial_size: "@patch_size"
    cache_grid: true
    prob: 0.3
  # Remove this flip if left and right are different classes.
  - {_target_: RandFlipd, keys: [image, label], spatial_axis: 0, prob: 0.5}
  - {_target_: RandScaleIntensityd, keys: image, factors: 0.1, prob: 1.0}
  - {_target_: RandShiftIntensityd, keys: image, offsets: 0.1, prob: 1.0}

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
    batch_size: 1
    num_workers: "@num_workers"
  # It pads a volume that is smaller than the patch, and crops the result back.
  inferer:
    _target_: SlidingWindowInferer
    roi_size: "@patch_size"
    sw_batch_size: 4
    overlap: 0.25
    mode: gaussian
  postprocessing:
    _target_: Compose
    transforms:
      - {_target_: AsDiscreted, keys: [pred, label], argmax: [true, false], to_onehot: "@num_classes"}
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
