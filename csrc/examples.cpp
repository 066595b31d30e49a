#include "examples.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "crc32c.h"

namespace stoker::tfrecord {
namespace {

// TFRecord stores a checksum after the bytes that it covers, rotated and offset.
bool sums_right(Span covered) {
  const uint32_t crc = crc32c(covered.begin, covered.size());
  return ((crc >> 15) | (crc << 17)) + 0xA282EAD8 == load<uint32_t>(covered.end);
}

Span payload_of(Span record) { return {record.begin + kHeaderBytes, record.end - 4}; }

// `filled` values of this row have been written already.
void append(Column& column, const Feature& feature, int64_t row, int64_t filled) {
  if (feature.count) {
    if (feature.kind != column.kind) throw Fault{kOtherKind, feature.kind};
    if (column.count && feature.count > column.count - filled) throw Fault{kOtherCount, filled + feature.count};
    if (column.out) {
      uint8_t* out = column.out + (row * column.count + filled) * number_bytes(column.kind);
      feature.each_run([&](Span run) { out = unpack(column.kind, run, out); });
    } else {
      feature.each_run([&](Span run) { column.runs.push_back(run); });
      column.values += feature.count;
    }
  }
  if (!column.step) column.steps.push_back(column.values);
}

}  // namespace

std::optional<uint64_t> declared_length(const uint8_t* header) {
  if (!sums_right({header, header + 8})) return std::nullopt;
  return load<uint64_t>(header);
}

std::vector<int64_t> frame(Span data, uint64_t limit) {
  std::vector<int64_t> sizes;
  while (data.size() >= kFrameBytes) {
    const auto length = declared_length(data.begin);
    if (!length || *length > limit || *length > data.size() - kFrameBytes) break;
    data.begin += sizes.emplace_back(*length + kFrameBytes);
  }
  return sizes;
}

std::optional<Reason> damage(Span record) {
  if (record.size() < kFrameBytes) return kOtherSize;
  const auto length = declared_length(record.begin);
  if (!length) return kBadHeader;
  if (*length != record.size() - kFrameBytes) return kOtherSize;
  if (!sums_right(payload_of(record))) return kBadChecksum;
  return std::nullopt;
}

int64_t Keys::find(Section section, std::string_view name) {
  Key* key = last_ ? last_->next : nullptr;
  if (!key || key->section != section || key->name != name) {
    const auto& known = by_name_[section - 1];
    const auto found = known.find(name);
    if (found == known.end()) return -1;
    key = found->second;
    if (last_) last_->next = key;
  }
  return (last_ = key)->number;
}

int64_t Keys::add(Section section, std::string_view name) {
  Key& key = keys_.emplace_back(Key{section, std::string(name), nullptr, int64_t(keys_.size())});
  by_name_[section - 1][key.name] = &key;
  return key.number;
}

Parser::Parser(std::vector<Column> wanted) : columns(std::move(wanted)) {
  for (const Column& column : columns) {
    const auto number = [&](Section section) -> int64_t {
      if (!(column.sections & section)) return -1;
      if (const int64_t known = keys_.find(section, column.key); known >= 0) return known;
      found_.emplace_back();
      return keys_.add(section, column.key);
    };
    own_.push_back({number(kFeatures), number(kFeatureLists)});
  }
}

void Parser::add(Span record) {
  Shortcut& shortcut = shortcuts_[record.size() % std::size(shortcuts_)];
  if (!follow(shortcut, record)) {
    parse(record);
    // Where records are seldom alike, learning must cost next to nothing.
    if (lessons_ < int64_t(std::size(shortcuts_)) + record_ / 64) ++lessons_, learn(record, shortcut);
  }
  ++record_;
}

// False leaves the row to `parse`, which also finds what is wrong with it.
bool Parser::follow(const Shortcut& shortcut, Span record) {
  if (!shortcut.pattern.fits(record) || !sums_right(payload_of(record))) return false;
  for (size_t at = 0; at < columns.size(); ++at) {
    const Column& column = columns[at];
    const Span run{record.begin + shortcut.runs[at].first, record.begin + shortcut.runs[at].second};
    if (column.kind == kInt64 && (run.end[-1] >= 0x80 || count_integers(run) != column.count)) return false;
    try {
      unpack(column.kind, run, column.out + record_ * column.count * number_bytes(column.kind));
    } catch (const Malformed&) {
      return false;
    }
  }
  return true;
}

// From the record that has just been parsed, if each column was even and had its numbers in one run.
void Parser::learn(Span record, Shortcut& shortcut) {
  if (columns.empty() || !joined_.empty()) return;
  std::vector<Span> holes;
  std::vector<std::pair<size_t, size_t>> runs;
  for (size_t at = 0; at < columns.size(); ++at) {
    const int64_t key = own_[at].first;
    if (!columns[at].out || key < 0 || found_[key].record != record_) return;
    Feature(found_[key].value).each_run([&](Span run) { holes.push_back(run); });
    if (holes.size() != at + 1) return;
    runs.emplace_back(holes[at].begin - record.begin, holes[at].end - record.begin);
  }
  each_entry(payload_of(record), joined_, [&](Section section, std::string_view key, Span value) {
    if (value.size() && keys_.find(section, key) < 0) holes.push_back(value);
  });
  shortcut.pattern.learn(record, holes);
  shortcut.runs = std::move(runs);
}

void Parser::parse(Span record) {
  int64_t at = -1;
  try {
    if (const auto reason = damage(record)) throw Fault{*reason};
    if (!found_.empty())
      each_entry(payload_of(record), joined_, [&](Section section, std::string_view key, Span value) {
        if (const int64_t number = keys_.find(section, key); number >= 0) found_[number] = {value, record_};
      });
    const auto here = [&](int64_t key) { return key >= 0 && found_[key].record == record_ ? &found_[key] : nullptr; };
    for (Column& column : columns) {
      ++at;
      if (column.kind == kNoKind) column.runs.push_back(payload_of(record)), ++column.values;
      else add_row(column, here(own_[at].first), here(own_[at].second));
      if (!column.out) column.offsets.push_back(column.step ? column.values : column.steps.size() - 1);
    }
  } catch (const Malformed&) {
    throw Fault{kMalformed, 0, at, record_};
  } catch (const Fault& fault) {
    throw Fault{fault.reason, fault.found, at, record_};
  }
}

void Parser::add_row(Column& column, const Found* feature, const Found* list) {
  int64_t filled = 0;
  if (feature) {
    if (const Feature values(feature->value); values.kind != kNoKind) {
      append(column, values, record_, 0);
      if (column.count ? values.count != column.count : column.step > 1 && values.count % column.step)
        throw Fault{kOtherCount, values.count};
      return;
    }
  } else if (list) {
    each_item(list->value, [&](const Field& item) {
      const Feature values(item.as(kDelimited));
      if (column.step && values.count != column.step) throw Fault{kOtherStep, values.count};
      append(column, values, record_, filled);
      filled += values.count;
    });
    if (column.count && filled != column.count) throw Fault{kOtherCount, filled};
    return;
  }
  if (!column.out) return;
  column.missing.push_back(record_);
  const int64_t at = record_ * column.count;
  if (column.kind == kInt64) std::fill_n(reinterpret_cast<int64_t*>(column.out) + at, column.count, 0);
  else std::fill_n(reinterpret_cast<float*>(column.out) + at, column.count, std::numeric_limits<float>::quiet_NaN());
}

void Parser::write(size_t at, uint8_t* out) const {
  const Column& column = columns[at];
  uint8_t* end = out;
  try {
    for (const Span run : column.runs) end = unpack(column.kind, run, end);
  } catch (const Malformed&) {
    const auto holding = [](const std::vector<int64_t>& ends, int64_t item) {
      return std::upper_bound(ends.begin(), ends.end(), item) - ends.begin() - 1;
    };
    const int64_t value = (end - out) / number_bytes(column.kind);
    const int64_t record = holding(column.offsets, column.step ? value : holding(column.steps, value));
    throw Fault{kMalformed, 0, int64_t(at), record};
  }
}

void Survey::add(Span record) {
  if (!damage(record)) {
    Joined joined;
    const bool whole = find_entries(payload_of(record), joined);
    bool sound = whole;
    for (const int64_t key : present_) {
      const Span value = *std::exchange(latest_[key], std::nullopt);
      if (!whole) continue;
      // The features beside a malformed one can still be read, so they count.
      try {
        if (keys.section(key) == kFeatures) count(tallies[key], Feature(value), false);
        else each_item(value, [&](const Field& item) { count(tallies[key], Feature(item.as(kDelimited)), true); });
      } catch (const Malformed&) {
        sound = false;
      }
    }
    if (sound) ++parsed;
    else if (!malformed++) first_malformed = records;
  }
  ++records;
}

// Of entries with one key, only the last counts.
bool Survey::find_entries(Span payload, Joined& joined) {
  present_.clear();
  try {
    each_entry(payload, joined, [&](Section section, std::string_view key, Span value) {
      int64_t number = keys.find(section, key);
      if (number < 0) {
        overflowed |= tallies.size() == kMostKeys || (key_bytes_ += key.size()) > kMostKeyBytes;
        if (overflowed) return;
        number = keys.add(section, key);
        tallies.emplace_back();
        latest_.emplace_back();
      }
      if (!std::exchange(latest_[number], value)) present_.push_back(number);
    });
  } catch (const Malformed&) {
    return false;
  }
  return true;
}

void Survey::count(Tally& tally, const Feature& feature, bool is_step) {
  if (feature.kind == kNoKind && !is_step) return;
  tally.least = std::min(tally.least, feature.count);
  tally.most = std::max(tally.most, feature.count);
  tally.values += feature.count;
  tally.bytes += feature.bytes;
  tally.steps += is_step;
  if (feature.count && tally.first[feature.kind - 1] < 0) tally.first[feature.kind - 1] = records;
  if (!feature.count && tally.empty == kNoKind) tally.empty = feature.kind;
}

}  // namespace stoker::tfrecord
