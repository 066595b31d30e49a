defaults: [resnet50]
reader:
  batch_size: 64
train:
  computation_time: 0.195
