# The whole job has 512 ranks.
defaults: [llama3_8b]
model:
  name: llama3_405b
  num_layers: 126
  parallelism: {tensor: 8, pipeline: 32, zero_stage: 1}
  transformer: {hidden_size: 16384, ffn_hidden_size: 53248, num_attention_heads: 128, num_kv_heads: 8}
checkpoint:
  checkpoint_folder: checkpoints/llama3_405b
