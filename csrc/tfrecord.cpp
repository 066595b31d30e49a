// Python's side of the TFRecord parser.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "common.h"
#include "crc32c.h"
#include "examples.h"

namespace stoker {
namespace {

using tfrecord::Column;
using tfrecord::Span;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Wanted = std::tuple<nb::bytes, int, int, int64_t, int64_t>;

constexpr int64_t kAhead = 4;
constexpr size_t kPrefetchBytes = 512;

PyObject* fault_type;

Span span_of(const Bytes& data) { return {data.data(), data.data() + data.size()}; }

Span record_at(const Bytes& data, int64_t start, int64_t size) {
  require(start >= 0 && size >= 0 && size <= length(data) - start, "a record lies outside the data");
  return {data.data() + start, data.data() + start + size};
}

nb::object to_array(std::vector<int64_t>& values) {
  values.reserve(1);  // NumPy needs an address
  auto* kept = new std::vector<int64_t>(std::move(values));
  const nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<std::vector<int64_t>*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, int64_t, nb::ndim<1>>(kept->data(), {kept->size()}, owner));
}

// The objects are made with the GIL, and filled without it.
nb::object to_list(const std::vector<Span>& strings) {
  nb::object list = nb::steal(PyList_New(strings.size()));
  if (!list) throw nb::python_error();
  std::vector<char*> targets;
  int64_t bytes = 0;
  for (const Span& string : strings) {
    PyObject* item = PyBytes_FromStringAndSize(nullptr, string.size());
    if (!item) throw nb::python_error();
    PyList_SET_ITEM(list.ptr(), targets.size(), item);
    targets.push_back(PyBytes_AS_STRING(item));
    bytes += string.size();
  }
  const NoGil released(0, bytes / 4);
  for (size_t i = 0; i < strings.size(); ++i) std::copy(strings[i].begin, strings[i].end, targets[i]);
  return list;
}

// Numbers are unpacked into memory of their exact size, which `allocate` may take from a pool.
nb::object to_numbers(const tfrecord::Parser& parser, size_t at, nb::handle allocate) {
  const Column& column = parser.columns[at];
  const nb::object array = allocate(at, column.values);
  const Rows out(array, Rows::kWritable);
  require(out.count == column.values && out.width == number_bytes(column.kind), "allocate gave the wrong size");
  const NoGil released(0, out.count * out.width);
  parser.write(at, reinterpret_cast<uint8_t*>(out.data));
  return array;
}

nb::object to_python(tfrecord::Parser& parser, size_t at, nb::handle allocate) {
  Column& column = parser.columns[at];
  if (column.out) return column.missing.empty() ? nb::none() : to_array(column.missing);
  const nb::object values = column.kind >= tfrecord::kFloat ? to_numbers(parser, at, allocate) : to_list(column.runs);
  return nb::make_tuple(values, to_array(column.offsets), column.step ? nb::none() : to_array(column.steps));
}

void add_all(tfrecord::Parser& parser, const Bytes& data, const int64_t* starts, const int64_t* sizes, int64_t count) {
  const NoGil released(count * 8, length(data));
  for (int64_t i = 0; i < count; ++i) {
    if (const int64_t later = i + kAhead; later < count) {
      const Span next = record_at(data, starts[later], sizes[later]);
      for (size_t at = 0; at < std::min(next.size(), kPrefetchBytes); at += 64) __builtin_prefetch(next.begin + at);
    }
    parser.add(record_at(data, starts[i], sizes[i]));
  }
}

nb::list parse_records(Bytes data, Indices starts, Indices sizes, const std::vector<Wanted>& wanted, nb::list outs,
                       nb::handle allocate) {
  const int64_t count = length(starts);
  require(length(sizes) == count, "starts and sizes differ in length");
  require(outs.size() == wanted.size(), "each column needs an out, or None");
  std::vector<Column> columns;
  std::vector<std::unique_ptr<Rows>> held;
  for (const auto& [key, sections, kind, width, step] : wanted) {
    require(0 <= kind && kind <= tfrecord::kInt64 && width >= 0 && step >= 0, "a kind or a count is out of range");
    const nb::object out = outs[columns.size()];
    columns.push_back({std::string(key.c_str(), key.size()), sections, tfrecord::Kind(kind), width, step});
    if (out.is_none()) continue;
    const Rows& rows = *held.emplace_back(std::make_unique<Rows>(out, Rows::kWritable));
    const int64_t item = number_bytes(columns.back().kind);
    require(kind >= tfrecord::kFloat && width > 0 && step > 0, "only even numbers can have an out");
    require(rows.count == count && rows.width == __int128{width} * item, "out does not fit the records");
    require(reinterpret_cast<uintptr_t>(rows.data) % item == 0, "out is not aligned");
    columns.back().out = reinterpret_cast<uint8_t*>(rows.data);
  }
  tfrecord::Parser parser(std::move(columns));
  try {
    add_all(parser, data, starts.data(), sizes.data(), count);
    nb::list results;
    for (size_t at = 0; at < wanted.size(); ++at) results.append(to_python(parser, at, allocate));
    return results;
  } catch (const tfrecord::Fault& fault) {
    PyErr_SetObject(fault_type, nb::make_tuple(fault.record, fault.column, int(fault.reason), fault.found).ptr());
    throw nb::python_error();
  }
}

nb::object frame_records(Bytes data, uint64_t limit) {
  std::vector<int64_t> sizes;
  {
    const NoGil released(0, length(data));
    sizes = tfrecord::frame(span_of(data), limit);
  }
  return to_array(sizes);
}

std::optional<uint64_t> record_length(nb::bytes header) {
  if (header.size() < tfrecord::kHeaderBytes) return std::nullopt;
  return tfrecord::declared_length(static_cast<const uint8_t*>(header.data()));
}

uint32_t checksum(Bytes data, bool portable) {
  const NoGil released(0, length(data));
  return (portable ? crc32c_portable : crc32c)(data.data(), data.size());
}

void survey_records(tfrecord::Survey& survey, Bytes data, Indices sizes) {
  const NoGil released(0, length(data));
  for (int64_t i = 0, start = 0; i < length(sizes); start += sizes.data()[i++])
    survey.add(record_at(data, start, sizes.data()[i]));
}

nb::list tallies_of(const tfrecord::Survey& survey) {
  nb::list rows;
  for (size_t key = 0; key < survey.tallies.size(); ++key) {
    const tfrecord::Tally& tally = survey.tallies[key];
    const std::string& name = survey.keys.name(key);
    rows.append(nb::make_tuple(nb::bytes(name.data(), name.size()), int(survey.keys.section(key)), tally.least,
                               tally.most, tally.values, tally.bytes, tally.steps, int(tally.empty),
                               nb::make_tuple(tally.first[0], tally.first[1], tally.first[2])));
  }
  return rows;
}

}  // namespace

void bind_tfrecord(nb::module_& module) {
  fault_type = PyErr_NewException("stoker._kernels.RecordFault", nullptr, nullptr);
  module.attr("RecordFault") = nb::handle(fault_type);
  module.def("crc32c", checksum, nb::arg("data"), nb::arg("portable") = false);
  module.def("record_length", record_length, nb::arg("header"));
  module.def("frame_records", frame_records, nb::arg("data"), nb::arg("limit"));
  module.def("parse_records", parse_records, nb::arg("data"), nb::arg("starts"), nb::arg("sizes"),
             nb::arg("wanted"), nb::arg("outs"), nb::arg("allocate"));
  using tfrecord::Survey;
  nb::class_<Survey>(module, "Survey")
      .def(nb::init<>())
      .def("add", survey_records, nb::arg("data"), nb::arg("sizes"))
      .def("tallies", tallies_of)
      .def_ro("parsed", &Survey::parsed)
      .def_ro("malformed", &Survey::malformed)
      .def_ro("first_malformed", &Survey::first_malformed)
      .def_ro("overflowed", &Survey::overflowed);
}

}  // namespace stoker
