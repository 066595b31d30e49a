# Tiny, with evaluation: a place to start from with overrides.
model:
  name: default
framework: pytorch
workflow:
  train: true
  evaluation: true
dataset:
  data_folder: data/default
  format: npz
  num_files_train: 64
  num_files_eval: 8
  num_samples_per_file: 1
  record_length_bytes: 4096
  num_subfolders_train: 2
  num_subfolders_eval: 2
reader:
  data_loader: pytorch
  batch_size: 4
  batch_size_eval: 1
train:
  epochs: 10
  computation_time: 1.0
evaluation:
  eval_time: 0.5
