#include "crc32c.h"

#include <cstring>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace stoker {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read as they lie in memory");

// `after[k][b]` is what the byte b adds to a checksum when k more bytes follow it.
struct Tables {
  uint32_t after[8][256]{};

  constexpr Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int k = 0; k < 8; ++k) {
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
        after[k][byte] = crc;
      }
    }
  }
};
constexpr Tables kTables;

uint64_t word_at(const uint8_t* data) {
  uint64_t word;
  std::memcpy(&word, data, 8);
  return word;
}

#if defined(__x86_64__)

#define STOKER_CRC __attribute__((target("sse4.2")))
STOKER_CRC inline uint64_t add_word(uint64_t crc, uint64_t word) { return __builtin_ia32_crc32di(crc, word); }
STOKER_CRC inline uint32_t add_byte(uint32_t crc, uint8_t byte) { return __builtin_ia32_crc32qi(crc, byte); }
const bool has_instruction = (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"));

#elif defined(__aarch64__) && (defined(__linux__) || defined(__ARM_FEATURE_CRC32))

// In assembly, as compilers disagree on how to turn on the intrinsics for one function.
#define STOKER_CRC
inline uint64_t add_word(uint64_t crc, uint64_t word) {
  asm volatile(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  return crc;
}
inline uint32_t add_byte(uint32_t crc, uint32_t byte) {
  asm volatile(".arch_extension crc\ncrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"(byte));
  return crc;
}
#ifdef __ARM_FEATURE_CRC32
const bool has_instruction = true;
#else
const bool has_instruction = getauxval(AT_HWCAP) & HWCAP_CRC32;
#endif

#endif

#ifdef STOKER_CRC

constexpr size_t kLane = 80;

// What a checksum becomes when a lane of zeros follows, by each of its bytes.
struct Shift {
  uint32_t by_byte[4][256]{};

  constexpr Shift() {
    for (int k = 0; k < 4; ++k) {
      for (uint32_t byte = 1; byte < 256; ++byte) {
        const uint32_t lowest = byte & -byte;
        uint32_t crc = by_byte[k][lowest] ^ by_byte[k][byte ^ lowest];
        if (byte == lowest) {
          crc = byte << 8 * k;
          for (size_t i = 0; i < kLane; ++i) crc = (crc >> 8) ^ kTables.after[0][crc & 0xFF];
        }
        by_byte[k][byte] = crc;
      }
    }
  }

  uint32_t operator()(uint32_t crc) const {
    return by_byte[0][crc & 0xFF] ^ by_byte[1][crc >> 8 & 0xFF] ^ by_byte[2][crc >> 16 & 0xFF] ^ by_byte[3][crc >> 24];
  }
};
constexpr Shift kShift;

// The instruction takes three cycles and can start in each, so three lanes are summed at once and then joined.
STOKER_CRC uint32_t by_instruction(const uint8_t* data, size_t size) {
  uint64_t crc = 0xFFFFFFFF;
  for (; size >= 3 * kLane; data += 3 * kLane, size -= 3 * kLane) {
    uint64_t second = 0, third = 0;
    for (size_t at = 0; at < kLane; at += 8) {
      crc = add_word(crc, word_at(data + at));
      second = add_word(second, word_at(data + kLane + at));
      third = add_word(third, word_at(data + 2 * kLane + at));
    }
    crc = kShift(kShift(crc) ^ second) ^ third;
  }
  for (; size >= 8; data += 8, size -= 8) crc = add_word(crc, word_at(data));
  for (; size > 0; ++data, --size) crc = add_byte(crc, *data);
  return ~crc;
}

#endif

}  // namespace

uint32_t crc32c_portable(const uint8_t* data, size_t size) {
  uint32_t crc = 0xFFFFFFFF;
  for (; size >= 8; data += 8, size -= 8) {
    const uint64_t word = word_at(data) ^ crc;
    crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= kTables.after[7 - k][(word >> 8 * k) & 0xFF];
  }
  for (; size > 0; ++data, --size) crc = (crc >> 8) ^ kTables.after[0][(crc ^ *data) & 0xFF];
  return ~crc;
}

uint32_t crc32c(const uint8_t* data, size_t size) {
#ifdef STOKER_CRC
  if (has_instruction) return by_instruction(data, size);
#endif
  return crc32c_portable(data, size);
}

}  // namespace stoker
