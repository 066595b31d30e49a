// TFRecord's framing, and its records as columns. It is free of Python, so that the fuzzer can build it alone.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_map>

#include "pattern.h"
#include "wire.h"

namespace stoker::tfrecord {

constexpr int64_t kHeaderBytes = 12, kFrameBytes = 16;

// The length that a record's header gives, unless it fails its checksum.
std::optional<uint64_t> declared_length(const uint8_t* header);

// The sizes, with their frames, of the records at the start of `data`. It stops at one that is not all there, has a
// bad header or is longer than `limit`.
std::vector<int64_t> frame(Span data, uint64_t limit);

enum Reason { kBadHeader, kOtherSize, kBadChecksum, kMalformed, kOtherKind, kOtherCount, kOtherStep };

struct Fault {
  Reason reason;
  int64_t found = 0;  // the kind or the count that did not fit
  int64_t column = -1, record = -1;
};

// Why a framed record cannot be trusted, if it cannot.
std::optional<Reason> damage(Span record);

// Numbers keys. Records mostly have their keys in one order, so it first tries the one that came next last time.
class Keys {
 public:
  // -1 if it has not been added.
  int64_t find(Section section, std::string_view key);
  int64_t add(Section section, std::string_view key);
  const std::string& name(int64_t number) const { return keys_[number].name; }
  Section section(int64_t number) const { return keys_[number].section; }

 private:
  struct Key {
    Section section;
    std::string name;
    Key* next;
    int64_t number;
  };
  std::deque<Key> keys_;
  std::unordered_map<std::string_view, Key*> by_name_[2];
  Key* last_ = nullptr;
};

// What is wanted of one key, and what has been read for it.
struct Column {
  std::string key;
  int sections;   // those to look in, as bits; a feature comes before a feature list
  Kind kind;      // kNoKind takes the whole record as one byte string
  int64_t count;  // the values of a row that is not missing, or 0 for any number
  int64_t step;   // the values of each step, which also divides those of a row; or 0 to keep `steps`
  // Room for `count` numbers a row, if they are to be written at once. Those of a missing row are NaN or 0.
  uint8_t* out = nullptr;

  int64_t values = 0;               // without `out`: how many `runs` hold
  std::vector<Span> runs{};         // byte strings, or numbers that are still packed
  std::vector<int64_t> offsets{0};  // without `out`: where each row ends, among the values or else the steps
  std::vector<int64_t> steps{0};    // where each step ends among the values
  std::vector<int64_t> missing{};   // with `out`: the rows that have no such feature
};

class Parser {
 public:
  explicit Parser(std::vector<Column> wanted);
  // Adds a row to each column, from a record with its frame, which must outlive `runs`. Throws `Fault`.
  void add(Span record);
  // Unpacks a column's runs of numbers, now that their count is known. Throws `Fault`.
  void write(size_t column, uint8_t* out) const;

  std::vector<Column> columns;

 private:
  struct Found {
    Span value;
    int64_t record = -1;
  };
  // A record's pattern, and where each column's one run of numbers starts and ends in it.
  struct Shortcut {
    Pattern pattern;
    std::vector<std::pair<size_t, size_t>> runs;
  };
  void parse(Span record);
  void add_row(Column& column, const Found* feature, const Found* list);
  void learn(Span record, Shortcut& shortcut);
  bool follow(const Shortcut& shortcut, Span record);

  Shortcut shortcuts_[4];  // by size, as integers vary in length
  int64_t lessons_ = 0;
  Keys keys_;
  Joined joined_;
  std::vector<Found> found_;                      // by key
  std::vector<std::pair<int64_t, int64_t>> own_;  // by column: its key in each section, or -1
  int64_t record_ = 0;
};

// What the records hold under one key. A feature list counts the values of each step, and a feature those of a record.
struct Tally {
  int64_t least = INT64_MAX, most = 0, values = 0, bytes = 0, steps = 0;
  int64_t first[3] = {-1, -1, -1};  // by kind: the first record that has such values
  Kind empty = kNoKind;             // the kind of its first empty list
};

// Learns the schema. Damaged records tell it nothing, and fail when they are read.
class Survey {
 public:
  static constexpr size_t kMostKeys = 100'000, kMostKeyBytes = 16 << 20;

  void add(Span record);

  Keys keys;
  std::vector<Tally> tallies;  // by key
  int64_t records = 0, parsed = 0, malformed = 0, first_malformed = -1;
  bool overflowed = false;  // whether it has met more keys than it keeps

 private:
  bool find_entries(Span payload, Joined& joined);
  void count(Tally& tally, const Feature& feature, bool is_step);

  std::vector<std::optional<Span>> latest_;  // by key, in this record
  std::vector<int64_t> present_;
  size_t key_bytes_ = 0;
};

}  // namespace stoker::tfrecord
