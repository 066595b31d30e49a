defaults: [resnet50]
train:
  computation_time: 0.435
