# Merged after train.yaml: scores models/model.pt on the validation cases.
validate#handlers:
  - _target_: CheckpointLoader
    load_path: $@ckpt_dir + '/model.pt'
    load_dict: {model: "@network"}
    map_location: "@device"
  - {_target_: StatsHandler, iteration_log: false}
  - {_target_: MetricsSaver, save_dir: "@output_dir", metrics: "*"}

run:
  - $@validate#evaluator.run()
