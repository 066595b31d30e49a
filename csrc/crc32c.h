// The Castagnoli checksum.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

// With the CPU's own instruction, if it has one.
uint32_t crc32c(const uint8_t* data, size_t size);
uint32_t crc32c_portable(const uint8_t* data, size_t size);

}  // namespace stoker
