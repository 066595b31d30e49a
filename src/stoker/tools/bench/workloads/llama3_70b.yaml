# The whole job has 64 ranks.
defaults: [llama3_8b]
model:
  name: llama3_70b
  num_layers: 80
  parallelism: {tensor: 8, zero_stage: 3}
  transformer: {hidden_size: 8192, ffn_hidden_size: 28672, num_attention_heads: 128, num_kv_heads: 8}
checkpoint:
  checkpoint_folder: checkpoints/llama3_70b
