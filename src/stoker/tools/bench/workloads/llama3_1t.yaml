# The whole job has 1,024 ranks.
defaults: [llama3_8b]
model:
  name: llama3_1t
  num_layers: 128
  parallelism: {tensor: 8, pipeline: 64, zero_stage: 1}
  transformer: {hidden_size: 25872, ffn_hidden_size: 98304, num_attention_heads: 192, num_kv_heads: 32}
checkpoint:
  checkpoint_folder: checkpoints/llama3_1t
