// Records of even numbers mostly differ in nothing but those numbers, and so need not be parsed one by one.
#pragma once

#include "wire.h"

namespace stoker::tfrecord {

// The bytes of one framed record outside some holes. Another that has the same has its fields in the same places.
class Pattern {
 public:
  // The holes are parts of the record's payload, in any order. Its last four bytes, the checksum, are left out too.
  void learn(Span record, std::vector<Span>& holes) {
    holes.push_back({record.end - 4, record.end});
    std::sort(holes.begin(), holes.end(), [](Span one, Span other) { return one.begin < other.begin; });
    size_ = record.size(), words_.clear();
    const uint8_t* at = record.begin;
    for (const Span hole : holes) {
      for (; at < hole.begin; at += std::min<size_t>(4, hole.begin - at)) {
        const uint32_t mask = UINT32_MAX >> 8 * (4 - std::min<size_t>(4, hole.begin - at));
        words_.push_back({size_t(at - record.begin), mask, load<uint32_t>(at)});
      }
      at = std::max(at, hole.end);
    }
  }

  bool fits(Span record) const {
    if (words_.empty() || record.size() != size_) return false;
    uint32_t differences = 0;
    for (const Word& word : words_) differences |= (load<uint32_t>(record.begin + word.at) ^ word.value) & word.mask;
    return !differences;
  }

 private:
  struct Word {
    size_t at;
    uint32_t mask, value;
  };
  size_t size_ = 0;
  std::vector<Word> words_;
};

}  // namespace stoker::tfrecord
