// Gives any bytes to the TFRecord parser: as a file, and as the payloads of two sound records.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "crc32c.h"
#include "examples.h"

using namespace stoker;
using namespace stoker::tfrecord;
// Each is allocated at its exact size, so that the sanitizer sees a step past its end.
using Bytes = std::vector<uint8_t>;

#define EXPECT(condition) ((condition) ? void() : (std::fprintf(stderr, "not so: %s\n", #condition), std::abort()))

namespace {

Span span_of(const Bytes& bytes) { return {bytes.data(), bytes.data() + bytes.size()}; }

Bytes framed(const Bytes& payload) {
  Bytes record(payload.size() + kFrameBytes);
  const auto put = [&](size_t at, const uint8_t* data, size_t size) {
    const uint32_t crc = crc32c(data, size), masked = ((crc >> 15) | (crc << 17)) + 0xA282EAD8;
    std::copy_n(data, size, &record[at]);
    std::memcpy(&record[at + size], &masked, 4);
  };
  const uint64_t length = payload.size();
  put(0, reinterpret_cast<const uint8_t*>(&length), 8);
  put(kHeaderBytes, payload.data(), length);
  return record;
}

// In a record the checksum follows the payload, and would hide a short overrun.
void read_bare(const Bytes& payload) {
  const auto read = [](Span message) {
    const Bytes alone(message.begin, message.end);
    const Feature feature(span_of(alone));
    if (feature.kind < kFloat) return;
    Bytes out(feature.count * number_bytes(feature.kind));
    uint8_t* end = out.data();
    feature.each_run([&](Span run) { end = unpack(feature.kind, run, end); });
    EXPECT(end == out.data() + out.size());
  };
  try {
    Joined joined;
    each_entry(span_of(payload), joined, [&](Section section, std::string_view, Span value) {
      if (section == kFeatures) read(value);
      else each_item(value, [&](const Field& step) { read(step.as(kDelimited)); });
    });
  } catch (const Malformed&) {
  }
}

// Gives the fault, if there is one.
std::optional<Reason> parse(const std::vector<Bytes>& records, Column wanted) {
  const bool plain = wanted.kind >= kFloat && wanted.count && wanted.step;
  Bytes out(plain ? records.size() * wanted.count * number_bytes(wanted.kind) : 0);
  wanted.out = out.data();
  Parser parser({wanted});
  const Column& column = parser.columns[0];
  try {
    for (const Bytes& record : records) parser.add(span_of(record));
    if (wanted.kind >= kFloat) parser.write(0, Bytes(column.values * number_bytes(wanted.kind)).data());
  } catch (const Fault& fault) {
    EXPECT(0 <= fault.record && size_t(fault.record) < records.size());
    return fault.reason;
  }
  // A row that was read by the pattern of the one before is what it would be alone.
  if (plain && records.size() > 1) {
    Bytes alone(out.size() / records.size());
    wanted.out = alone.data();
    Parser({wanted}).add(span_of(records.back()));
    EXPECT(std::equal(alone.rbegin(), alone.rend(), out.rbegin()));
  }
  if (wanted.kind < kFloat) EXPECT(size_t(column.values) == column.runs.size());
  for (const Span run : column.runs) EXPECT(crc32c(run.begin, run.size()) == crc32c_portable(run.begin, run.size()));
  if (!plain) {
    EXPECT(column.offsets.size() == records.size() + 1);
    EXPECT((column.step ? column.offsets.back() : column.steps.at(column.offsets.back())) == column.values);
  }
  return std::nullopt;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  EXPECT(crc32c(data, size) == crc32c_portable(data, size));
  Span rest{data, data + size};
  for (const int64_t found : frame(rest, 1 << 10)) {
    EXPECT(damage({rest.begin, rest.begin + found}).value_or(kBadChecksum) == kBadChecksum);
    rest.begin += found;
  }
  parse({Bytes(data, data + size)}, {"a", kFeatures, kInt64, 0, 1});

  const uint8_t* cut = std::find(data, data + size, '|');
  std::vector<Bytes> records;
  Survey survey;
  for (const Bytes& payload : {Bytes(data, cut), Bytes(std::min(cut + 1, data + size), data + size)}) {
    read_bare(payload);
    survey.add(span_of(records.emplace_back(framed(payload))));
  }
  // The first again, with one bit changed, is the likeliest to fit its pattern wrongly.
  Bytes near(data, cut);
  if (!near.empty()) near[crc32c(data, size) % near.size()] ^= 1 << size % 8;
  const std::vector<Bytes> alike{records[0], framed(near)};
  EXPECT(!parse(records, {"", 0, kNoKind, 1, 1}));
  for (size_t key = 0; key < std::min<size_t>(survey.tallies.size(), 4); ++key) {
    const std::string& name = survey.keys.name(key);
    const Tally& tally = survey.tallies[key];
    const Section section = survey.keys.section(key);
    for (const Kind kind : {kBytes, kFloat, kInt64}) {
      // What the survey has found must fit every record that it could parse.
      if (!survey.malformed && tally.first[kind - 1] >= 0 && std::count(tally.first, tally.first + 3, -1) == 2) {
        const int64_t even = tally.least == tally.most ? tally.most : 0;
        const Column inferred = section == kFeatures ? Column{name, section, kind, even, 1}
                                                     : Column{name, section, kind, 0, even};
        EXPECT(parse(records, inferred).value_or(kMalformed) == kMalformed);
        parse(alike, inferred);
      }
      parse(records, {name, kFeatures | kFeatureLists, kind, int64_t(size % 5), int64_t(size / 5 % 3)});
    }
  }
  return 0;
}
