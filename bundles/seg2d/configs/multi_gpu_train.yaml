# Merged after train.yaml, under torchrun.
device: $torch.device('cuda', int(os.environ['LOCAL_RANK']))
network:
  _target_: torch.nn.parallel.DistributedDataParallel
  module: $@network_def.to(@device)
  device_ids: ["@device"]

train#dataloader#sampler: {_target_: DistributedSampler, dataset: "@train#dataset", shuffle: true}
train#dataloader#shuffle: false
train#handlers#2#_disabled_: $dist.get_rank() > 0
validate#dataloader#sampler: {_target_: DistributedSampler, dataset: "@validate#dataset", shuffle: false, even_divisible: false}
validate#evaluator#val_handlers: $None if dist.get_rank() > 0 else @validate#handlers

initialize:
  - $import torch.distributed as dist
  - $dist.is_initialized() or dist.init_process_group(backend='nccl')
  - $torch.cuda.set_device(@device)
  - $monai.utils.set_determinism(seed=0)
finalize:
  - $dist.is_initialized() and dist.destroy_process_group()
