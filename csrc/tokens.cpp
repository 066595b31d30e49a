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

template <class Token, bool kSwap, class Writer>
STOKER_INLINE void write_tokens(Writer& writer, const char* record, int64_t first, int64_t last) {
  while (first < last) {
    const int64_t piece = std::min(last - first, writer.room() / 8);
    int64_t* __restrict to = reinterpret_cast<int64_t*>(writer.at());
    for (int64_t i = 0; i < piece; ++i) to[i] = load<Token, kSwap>(record, first + i);
    writer.advance(piece * 8);
    first += piece;
  }
}

template <class Token, bool kSwap, class Writer>
STOKER_VECTORIZED void widen_rows(const char* const* records, int64_t count, int64_t seq_len,
                                  int64_t* inputs, int64_t* targets, Extremes& extremes) {
  Writer to_inputs(reinterpret_cast<char*>(inputs)), to_targets(reinterpret_cast<char*>(targets));
  Token least = std::numeric_limits<Token>::max(), most = std::numeric_limits<Token>::min();
  const int64_t bytes = (seq_len + 1) * sizeof(Token);
  for (int64_t row = 0; row < count; ++row) {
    const char* record = records[row];
    if (row + 1 < count) prefetch(records[row + 1], bytes);
    for (int64_t i = 0; i <= seq_len; ++i) {
      const Token token = load<Token, kSwap>(record, i);
      least = std::min(least, token);
      most = std::max(most, token);
    }
    write_tokens<Token, kSwap>(to_inputs, record, 0, seq_len);
    write_tokens<Token, kSwap>(to_targets, record, 1, seq_len + 1);
  }
  to_inputs.finish();
  to_targets.finish();
  extremes.least = std::min<int64_t>(extremes.least, least);
  extremes.most = std::max<int64_t>(extremes.most, most);
}

template <bool kSwap, class Writer>
auto widener(int64_t token_bytes, bool is_signed) {
  switch (token_bytes) {
    case 1: return is_signed ? widen_rows<int8_t, kSwap, Writer> : widen_rows<uint8_t, kSwap, Writer>;
    case 2: return is_signed ? widen_rows<int16_t, kSwap, Writer> : widen_rows<uint16_t, kSwap, Writer>;
    case 4: return is_signed ? widen_rows<int32_t, kSwap, Writer> : widen_rows<uint32_t, kSwap, Writer>;
    case 8: return widen_rows<int64_t, kSwap, Writer>;
    default: throw std::invalid_argument("a token has 1, 2, 4 or 8 bytes");
  }
}

std::pair<int64_t, int64_t> widen(const Files& files, Indices rows, int64_t token_bytes, bool is_signed,
                                  bool swap, Tokens inputs, Tokens targets) {
  const auto choose = swap                              ? widener<true, PlainWriter>
                      : worth_streaming(inputs.nbytes()) ? widener<false, StreamWriter>
                                                         : widener<false, PlainWriter>;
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
