# Gives each 2D picture one class. Every value at the top can be changed here, or with `bt train --set ID=VALUE`.
imports:
  - $import pathlib

bundle_root: .
ckpt_dir: $@bundle_root + '/models'
# Stock MONAI reads one folder for each class from here, in alphabetical order. `bt train --data` takes its place.
dataset_dir: $@bundle_root + '/data'

in_channels: 1
num_classes: 6
image_size: [64, 64]  # each at least 32
epochs: 12
val_interval: 1
batch_size: 16
learning_rate: 0.003
num_workers: 0
device: $torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')

folders: $sorted(path for path in pathlib.Path(@dataset_dir).iterdir() if path.is_dir())
datalist: "$[{'image': str(file), 'label': at} for at, path in enumerate(@folders) for file in sorted(path.glob('[!.]*'))]"
partitions: $monai.data.partition_dataset(@datalist, ratios=[4, 1], shuffle=True, seed=0)

network_def:
  _target_: DenseNet
  spatial_dims: 2
  in_channels: "@in_channels"
  out_channels: "@num_classes"
  init_features: 24
  growth_rate: 16
  block_config: [2, 2, 2]
network: $@network_def.to(@device)

loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"
lr_scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  optimizer: "@optimizer"
  T_max: "@epochs"

load:
  - {_target_: LoadImaged, keys: image}
  - {_target_: EnsureChannelFirstd, keys: image}
  - {_target_: Resized, keys: image, spatial_size: "@image_size"}
  - {_target_: ScaleIntensityd, keys: image}

augment:
  # Remove this flip if the side tells the class.
  - {_target_: RandFlipd, keys: image, spatial_axis: 0, prob: 0.5}
  - {_target_: RandScaleIntensityd, keys: image, factors: 0.1, prob: 1.0}

train:
  dataset:
    _target_: CacheDataset
    data: $@partitions[0]
    transform: {_target_: Compose, transforms: $@load + @augment}
  dataloader:
    _target_: DataLoader
    dataset: "@train#dataset"
    batch_size: "@batch_size"
    shuffle: true
    num_workers: "@num_workers"
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@epochs"
    train_data_loader: "@train#dataloader"
    network: "@network"
    loss_function: "@loss"
    optimizer: "@optimizer"
    train_handlers:
      - {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false}
      - {_target_: ValidationHandler, validator: "@validate#evaluator", interval: "@val_interval"}
      - _target_: StatsHandler
        tag_name: train_loss
        output_transform: $monai.handlers.from_engine(['loss'], first=True)

validate:
  dataset:
    _target_: CacheDataset
    data: $@partitions[1]
    transform: {_target_: Compose, transforms: "@load"}
  dataloader:
    _target_: DataLoader
    dataset: "@validate#dataset"
    batch_size: "@batch_size"
    num_workers: "@num_workers"
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate#dataloader"
    network: "@network"
    decollate: false
    key_val_metric:
      val_accuracy:
        _target_: ignite.metrics.Accuracy
        output_transform: $monai.handlers.from_engine(['pred', 'label'])
    val_handlers:
      - {_target_: StatsHandler, iteration_log: false}
      - _target_: CheckpointSaver
        save_dir: "@ckpt_dir"
        save_dict: {model: "@network"}
        save_key_metric: true
        key_metric_filename: model.pt

initialize:
  - $monai.utils.set_determinism(seed=0)
run:
  - $@train#trainer.run()
