defaults: [cosmoflow]
reader:
  file_shuffle: "off"
  sample_shuffle: "off"
train:
  computation_time: 0.00936
