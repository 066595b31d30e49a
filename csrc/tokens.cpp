// Token widening: stored ids to int64 inputs and targets, in one pass over the file.
#include <nanobind/stl/pair.h>

#include <limits>

#include "copy.h"
#include "files.h"
#include "stream.h"

namespace stoker {
namespace {

using Tokens = nb::ndarray<int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

struct Extremes {
  int64_t least = INT64_MAX, most = INT64_MIN;
};

// A header of any length may come before the tokens, so they need not be aligned.
template <class Token, bool kSwap>
STOKER_INLINE Token load(const char* record, int64_t index) {
  Token token;
  std::memcpy(&token, record + index * sizeof(Token), sizeof(Token));
  if constexpr (kSwap && sizeof(Token) == 2) return __builtin_bswap16(token);
  if constexpr (kSwap && sizeof(Token) == 4) return __builtin_bswap32(token);
  if constexpr (kSwap && sizeof(Token) == 8) return __builtin_bswap64(token);
  return token;
}

#ifdef __SSE2__
// Eight tokens to one line. Left to itself, the compiler puts the line together on the stack, and stalls.
template <class Token>
STOKER_INLINE void stream_widened(__m128i* to, const char* from) {
  constexpr bool kSigned = std::numeric_limits<Token>::is_signed;
  const __m128i zero = _mm_setzero_si128(), first = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  __m128i fours[2];
  if constexpr (sizeof(Token) == 2) {
    const __m128i high = kSigned ? _mm_srai_epi16(first, 15) : zero;
    fours[0] = _mm_unpacklo_epi16(first, high), fours[1] = _mm_unpackhi_epi16(first, high);
  } else {
    fours[0] = first, fours[1] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + 1);
  }
  for (const __m128i four : fours) {
    const __m128i high = kSigned ? _mm_srai_epi32(four, 31) : zero;
    _mm_stream_si128(to++, _mm_unpacklo_epi32(four, high));
    _mm_stream_si128(to++, _mm_unpackhi_epi32(four, high));
  }
}
#endif

// While it streams, it fetches the record `next` a little at a time, so that reads and writes overlap.
template <class Token, bool kSwap, bool kStream>
STOKER_INLINE void write_tokens(int64_t* __restrict to, const char* record, int64_t count, const char* next) {
  int64_t done = 0;
#ifdef __SSE2__
  if constexpr (kStream && (sizeof(Token) == 2 || sizeof(Token) == 4)) {
    for (const int64_t head = std::min(bytes_to_line(to) / 8, count); done < head; ++done)
      to[done] = load<Token, kSwap>(record, done);
    for (; done + 8 <= count; done += 8) {
      if (next && done * sizeof(Token) % kLine < 8 * sizeof(Token)) __builtin_prefetch(next + done * sizeof(Token));
      stream_widened<Token>(reinterpret_cast<__m128i*>(to + done), record + done * sizeof(Token));
    }
    next = nullptr;
  }
#endif
  if (next) prefetch(next, count * sizeof(Token));
  for (; done < count; ++done) to[done] = load<Token, kSwap>(record, done);
}

template <class Token, bool kSwap, bool kStream>
STOKER_VECTORIZED void widen_rows(const char* const* records, int64_t count, int64_t seq_len,
                                  int64_t* inputs, int64_t* targets, Extremes& extremes) {
  Token least = std::numeric_limits<Token>::max(), most = std::numeric_limits<Token>::min();
  for (int64_t row = 0; row < count; ++row) {
    const char* record = records[row];
    const char* next = row + 1 < count ? records[row + 1] : nullptr;
    for (int64_t i = 0; i <= seq_len; ++i) {
      const Token token = load<Token, kSwap>(record, i);
      least = std::min(least, token);
      most = std::max(most, token);
    }
    write_tokens<Token, kSwap, kStream>(inputs + row * seq_len, record, seq_len, next);
    write_tokens<Token, kSwap, kStream>(targets + row * seq_len, record + sizeof(Token), seq_len, nullptr);
  }
  fence();
  extremes.least = std::min<int64_t>(extremes.least, least);
  extremes.most = std::max<int64_t>(extremes.most, most);
}

template <bool kSwap, bool kStream>
auto widener(int64_t token_bytes, bool is_signed) {
  switch (token_bytes) {
    case 1: return is_signed ? widen_rows<int8_t, kSwap, kStream> : widen_rows<uint8_t, kSwap, kStream>;
    case 2: return is_signed ? widen_rows<int16_t, kSwap, kStream> : widen_rows<uint16_t, kSwap, kStream>;
    case 4: return is_signed ? widen_rows<int32_t, kSwap, kStream> : widen_rows<uint32_t, kSwap, kStream>;
    case 8: return widen_rows<int64_t, kSwap, kStream>;
    default: throw std::invalid_argument("a token has 1, 2, 4 or 8 bytes");
  }
}

std::pair<int64_t, int64_t> widen(const Files& files, Indices rows, int64_t token_bytes, bool is_signed,
                                  bool swap, Tokens inputs, Tokens targets) {
  const auto choose = swap                              ? widener<true, false>
                      : worth_streaming(inputs.nbytes()) ? widener<false, true>
                                                         : widener<false, false>;
  const auto kernel = choose(token_bytes, is_signed);
  const int64_t count = length(rows), seq_len = files.width() / token_bytes - 1;
  for (const Tokens* out : {&inputs, &targets}) {
    require(length(*out) == count && int64_t(out->shape(1)) == seq_len, "out does not fit the rows");
    require(reinterpret_cast<uintptr_t>(out->data()) % 8 == 0, "out must be aligned");
  }
  Extremes extremes;
  const NoGil released;
  files.visit(rows.data(), count, [&](const char* const* records, int64_t group, int64_t done) {
    kernel(records, group, seq_len, inputs.data() + done * seq_len, targets.data() + done * seq_len, extremes);
  });
  return {extremes.least, extremes.most};
}

}  // namespace

void bind_tokens(nb::module_& module) {
  module.def("widen", widen, nb::arg("files"), nb::arg("rows"), nb::arg("token_bytes"), nb::arg("signed"),
             nb::arg("swap"), nb::arg("inputs").noconvert(), nb::arg("targets").noconvert());
}

}  // namespace stoker
