# Image classification: large files of small samples, read in order. The step time is an H100's.
model:
  name: resnet50
framework: tensorflow
workflow:
  train: true
dataset:
  data_folder: data/resnet50
  format: tfrecord
  num_files_train: 1024
  num_samples_per_file: 1251
  record_length_bytes: 114660.07
  record_length_bytes_resize: 150528
reader:
  data_loader: tensorflow
  batch_size: 400
  read_threads: 8
train:
  epochs: 5
  computation_time: 0.224
metric:
  au: 0.90
