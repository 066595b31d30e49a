defaults: [unet3d]
reader:
  batch_size: 4
train:
  computation_time: 1.3604
