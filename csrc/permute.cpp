// A keyed permutation of 0..n-1 that needs no memory: a Feistel network with cycle walking.
// Saved states depend on every constant here. tests/test_kernels.py pins the results.
#include "common.h"

namespace stoker {
namespace {

constexpr int kRounds = 8;
constexpr int64_t kMostRows = int64_t{1} << 62;
// Narrower halves make some permutations much likelier than others.
constexpr int kFewestBits = 5;

STOKER_INLINE uint32_t scramble(uint32_t x) {
  x *= 0x9E3779B1u;
  x ^= x >> 15;
  x *= 0x85EBCA77u;
  return x ^ (x >> 13);
}

// Permutes the pairs (high, low) in 0..highs-1 by 0..2^bits-1. As `highs` need not be a power of two,
// the pairs barely outnumber n, and walking is rare.
struct Network {
  Network(uint64_t n, uint64_t key) : n(n) {
    while ((uint64_t{1} << (2 * bits)) < n) ++bits;
    mask = (uint32_t{1} << bits) - 1;
    highs = std::max<uint64_t>((n + mask) >> bits, 1 << kFewestBits);
    for (uint32_t& round_key : keys) {  // SplitMix64
      uint64_t z = key += 0x9E3779B97F4A7C15ull;
      z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
      z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
      round_key = (z ^ (z >> 31)) >> 32;
    }
  }

  STOKER_INLINE void two_rounds(int round, uint32_t& high, uint32_t& low) const {
    low ^= scramble(high ^ keys[round]) >> (32 - bits);
    const uint32_t sum = high + ((uint64_t{scramble(low ^ keys[round + 1])} * highs) >> 32);
    high = sum >= highs ? sum - highs : sum;
  }

  uint64_t step(uint64_t x) const {
    uint32_t high = x >> bits, low = x & mask;
    for (int round = 0; round < kRounds; round += 2) two_rounds(round, high, low);
    return uint64_t{high} << bits | low;
  }

  uint64_t n;
  int bits = kFewestBits;
  uint32_t mask, highs, keys[kRounds];
};

constexpr int64_t kGroup = 256;

// One pass over the group for each pair of rounds, and no branch, so that the compiler can use vectors.
// Returns whether any value is left past the end.
STOKER_VECTORIZED bool step_group(const Network network, int64_t* values, int64_t count) {
  uint32_t high[kGroup], low[kGroup];
  for (int64_t i = 0; i < count; ++i) {
    high[i] = uint64_t(values[i]) >> network.bits;
    low[i] = values[i] & network.mask;
  }
  for (int round = 0; round < kRounds; round += 2)
    for (int64_t i = 0; i < count; ++i) network.two_rounds(round, high[i], low[i]);
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t value = uint64_t{high[i]} << network.bits | low[i];
    values[i] = value, signs |= network.n - 1 - value;
  }
  return signs >> 63;
}

void permute(MutableIndices positions, int64_t n, uint64_t key) {
  require(n >= 0 && n <= kMostRows, "a permutation holds at most 2**62 rows");
  const Network network(n, key);
  const int64_t total = length(positions);
  const NoGil released(total / 8, 0);
  for (int64_t done = 0; done < total; done += kGroup) {
    const int64_t count = std::min(kGroup, total - done);
    int64_t* group = positions.data() + done;
    uint64_t signs = 0;
    for (int64_t i = 0; i < count; ++i) signs |= uint64_t(group[i]) | (network.n - 1 - uint64_t(group[i]));
    for (int64_t i = 0; i < count && signs >> 63; ++i) checked(group[i], n);
    if (!step_group(network, group, count)) continue;
    for (int64_t i = 0; i < count; ++i)
      while (uint64_t(group[i]) >= network.n) group[i] = network.step(group[i]);
  }
}

}  // namespace

void bind_permute(nb::module_& module) {
  module.def("permute", permute, nb::arg("positions").noconvert(), nb::arg("n"), nb::arg("key"));
}

}  // namespace stoker
