// The compiled kernels. Their contracts are in src/stoker/_kernels.pyi.
#include "common.h"

NB_MODULE(_kernels, module) {
  // Daemon threads may still hold objects at exit.
  nanobind::set_leak_warnings(false);
  stoker::bind_boxes(module);
  stoker::bind_files(module);
  stoker::bind_filters(module);
  stoker::bind_gather(module);
  stoker::bind_packing(module);
  stoker::bind_pad(module);
  stoker::bind_parquet(module);
  stoker::bind_permute(module);
  stoker::bind_ranges(module);
  stoker::bind_resample(module);
  stoker::bind_spans(module);
  stoker::bind_sparse(module);
  stoker::bind_tfrecord(module);
  stoker::bind_tokens(module);
  stoker::bind_turns(module);
}
