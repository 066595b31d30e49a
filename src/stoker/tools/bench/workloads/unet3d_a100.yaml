defaults: [unet3d]
train:
  computation_time: 0.636
