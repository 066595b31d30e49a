defaults: [resnet50]
