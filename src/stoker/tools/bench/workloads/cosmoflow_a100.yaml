defaults: [cosmoflow]
train:
  computation_time: 0.00551
