cmake_minimum_required(VERSION 3.18...3.31)
project(stoker LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernels NOMINSIZE
  csrc/boxes.cpp
  csrc/bus_guard.cpp
  csrc/crc32c.cpp
  csrc/direct.cpp
  csrc/examples.cpp
  csrc/files.cpp
  csrc/filters.cpp
  csrc/gather.cpp
  csrc/module.cpp
  csrc/packing.cpp
  csrc/pad.cpp
  csrc/parquet.cpp
  csrc/permute.cpp
  csrc/ranges.cpp
  csrc/resample.cpp
  csrc/spans.cpp
  csrc/sparse.cpp
  csrc/tfrecord.cpp
  csrc/tokens.cpp
  csrc/turns.cpp)
target_compile_features(_kernels PRIVATE cxx_std_17)
target_compile_options(_kernels PRIVATE -Wall -Wextra)

install(TARGETS _kernels LIBRARY DESTINATION stoker)
