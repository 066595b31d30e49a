"""`stoker bench`: whether storage keeps accelerators busy, from the workloads and plugins of DLIO Benchmark."""
