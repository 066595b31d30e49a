// The protobuf encoding of tf.train.Example and SequenceExample. Nothing here reads outside the span it is given.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <forward_list>
#include <string_view>
#include <vector>

namespace stoker::tfrecord {

struct Malformed {};

constexpr uint64_t kEachByte = 0x0101010101010101;

struct Span {
  const uint8_t *begin = nullptr, *end = nullptr;

  size_t size() const { return end - begin; }
  std::string_view text() const { return {reinterpret_cast<const char*>(begin), size()}; }
};

template <class T>
T load(const uint8_t* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

// Spans stay in registers only if all that takes them by reference is inlined.
#define STOKER_WIRE inline __attribute__((always_inline))

STOKER_WIRE uint64_t take_varint(Span& rest) {
  if (__builtin_expect(rest.begin != rest.end && *rest.begin < 0x80, 1)) return *rest.begin++;
  uint64_t value = 0;
  for (int shift = 0; shift < 70 && rest.begin != rest.end; shift += 7) {
    const uint64_t byte = *rest.begin++;
    value |= (byte & 0x7F) << shift;
    if (byte < 0x80) return value;
  }
  throw Malformed{};
}

enum Wire { kVarint = 0, kEightBytes = 1, kDelimited = 2, kFourBytes = 5 };

struct Field {
  uint64_t number, wire;
  Span value;

  // A known field of another wire type is refused rather than skipped, as it belongs to another message.
  Span as(Wire wanted) const {
    if (wire != wanted) throw Malformed{};
    return value;
  }
};

__attribute__((noinline)) inline Field first_field(Span rest) {
  const uint64_t tag = take_varint(rest), wire = tag & 7;
  if (tag < 8 || tag > UINT32_MAX) throw Malformed{};
  if (wire == kVarint) {
    const uint8_t* begin = rest.begin;
    take_varint(rest);
    return {tag >> 3, wire, {begin, rest.begin}};
  }
  const uint64_t size = wire == kDelimited    ? take_varint(rest)
                        : wire == kFourBytes  ? 4
                        : wire == kEightBytes ? 8
                                              : UINT64_MAX;
  if (size > rest.size()) throw Malformed{};
  return {tag >> 3, wire, {rest.begin, rest.begin + size}};
}

// Nearly every field is delimited, with a tag of one byte and a length of one or two.
STOKER_WIRE Field take_field(Span& rest) {
  if (const uint8_t* at = rest.begin; __builtin_expect(rest.size() >= 3 && (at[0] & 0x87) == kDelimited, 1)) {
    const uint64_t number = at[0] >> 3;
    size_t size = at[1];
    at += 2;
    if (size >= 0x80) size = *at < 0x80 ? (size & 0x7F) | size_t{*at++} << 7 : SIZE_MAX;
    if (__builtin_expect(number && size <= size_t(rest.end - at), 1)) {
      rest.begin = at + size;
      return {number, kDelimited, {at, at + size}};
    }
  }
  const Field field = first_field(rest);
  rest.begin = field.value.end;
  return {field.number, field.wire, {field.value.begin, field.value.end}};
}

// Every repeated field of these messages has the number 1.
template <class Visit>
STOKER_WIRE void each_item(Span message, Visit visit) {
  while (message.size())
    if (const Field field = take_field(message); field.number == 1) visit(field);
}

STOKER_WIRE int64_t count_integers(Span run) {
  int64_t ends = 0;
  for (; run.size() >= 8; run.begin += 8) ends += (~load<uint64_t>(run.begin) >> 7 & kEachByte) * kEachByte >> 56;
  for (; run.size(); ++run.begin) ends += *run.begin < 0x80;
  return ends;
}

// The numbers of a Feature's fields.
enum Kind { kNoKind = 0, kBytes = 1, kFloat = 2, kInt64 = 3 };

// The values of one Feature message.
class Feature {
 public:
  Kind kind = kNoKind;
  int64_t count = 0, bytes = 0;  // `bytes` are those of its byte strings

  // As in protobuf, a list of another kind replaces those before it, and one of the same kind adds to them.
  explicit STOKER_WIRE Feature(Span message) {
    for (Span rest = message; rest.size();) {
      const Span from = rest;
      const Field field = take_field(rest);
      if (field.number > kInt64) continue;
      if (field.number != uint64_t(kind)) kind = Kind(field.number), count = bytes = runs_ = 0, lists_ = from;
      each_item(field.as(kDelimited), [&](const Field& item) { measure(item); });
    }
  }

  // A run is a byte string, some packed numbers, or one unpacked number, which has the same bytes as a packed one.
  template <class Visit>
  void each_run(Visit visit) const {
    if (runs_ == 1) return visit(last_);
    for (Span rest = lists_; rest.size();)
      if (const Field field = take_field(rest); field.number == uint64_t(kind))
        each_item(field.value, [&](const Field& item) { visit(item.value); });
  }

 private:
  STOKER_WIRE void measure(const Field& item) {
    const Wire unpacked = kind == kFloat ? kFourBytes : kind == kInt64 ? kVarint : kDelimited;
    const Span run = item.wire == kDelimited ? item.value : item.as(unpacked);
    last_ = run, ++runs_;
    if (kind == kBytes) {
      ++count, bytes += run.size();
    } else if (kind == kFloat) {
      if (run.size() % 4) throw Malformed{};
      count += run.size() / 4;
    } else {
      if (run.size() && run.end[-1] >= 0x80) throw Malformed{};
      count += count_integers(run);
    }
  }

  Span lists_, last_;
  int64_t runs_ = 0;
};

// The lengths of token ids cannot be predicted, so this does not branch on them.
STOKER_WIRE uint64_t take_integer(Span& run) {
  uint64_t word = run.size() >= 8 ? load<uint64_t>(run.begin) : UINT64_MAX;
  const uint64_t ends = ~word & kEachByte << 7;
  if (!ends) return take_varint(run);
  run.begin += __builtin_ctzll(ends) / 8 + 1;
  word &= ends ^ (ends - 1);
  word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1;
  word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2;
  return (word & 0x000000000FFFFFFF) | (word & 0x0FFFFFFF00000000) >> 4;
}

// Writes as many numbers as a Feature counted in this run, and returns their end.
inline uint8_t* unpack(Kind kind, Span run, uint8_t* out) {
  if (kind == kFloat) return std::copy(run.begin, run.end, out);
  for (; run.size(); out += 8) {
    const uint64_t value = take_integer(run);
    std::memcpy(out, &value, 8);
  }
  return out;
}

constexpr int64_t number_bytes(Kind kind) { return kind == kFloat ? 4 : 8; }

// The numbers of a SequenceExample's fields. An Example has only the first.
enum Section { kFeatures = 1, kFeatureLists = 2 };

// Keeps the values that were written in several parts, and so had to be joined.
using Joined = std::forward_list<std::vector<uint8_t>>;

// Calls `visit(section, key, value)` for each entry of a record's maps. A value is a Feature or a FeatureList.
template <class Visit>
void each_entry(Span record, Joined& joined, Visit visit) {
  while (record.size()) {
    const Field section = take_field(record);
    if (section.number > kFeatureLists) continue;
    each_item(section.as(kDelimited), [&](const Field& entry) {
      Span key, value;
      std::vector<uint8_t>* parts = nullptr;
      for (Span rest = entry.as(kDelimited); rest.size();) {
        const Field field = take_field(rest);
        if (field.number == 1) key = field.as(kDelimited);
        if (field.number != 2) continue;
        const Span part = field.as(kDelimited);
        if (value.size() && !parts) parts = &joined.emplace_front(value.begin, value.end);
        if (parts) parts->insert(parts->end(), part.begin, part.end);
        value = parts ? Span{parts->data(), parts->data() + parts->size()} : part;
      }
      visit(Section(section.number), key.text(), value);
    });
  }
}

}  // namespace stoker::tfrecord
