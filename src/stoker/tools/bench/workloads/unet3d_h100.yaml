defaults: [unet3d]
