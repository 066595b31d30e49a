// A small coverage-guided fuzzer with libFuzzer's entry point, since GCC has none of its own.
// Usage: fuzzer SECONDS SEED FIND_PATH < inputs, in hexadecimal, one a line
#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <random>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace {

using Bytes = std::vector<uint8_t>;
constexpr size_t kEdges = 1 << 16, kMostBytes = 1024;

uint8_t hits[kEdges];
uintptr_t previous;
// For each edge, a bit for each power of two that its hits in one run have reached.
uint8_t seen[kEdges];
bool is_new;
uint16_t touched[kEdges];
size_t touched_count;

const Bytes* current;
const char* find_path;
std::mt19937_64 chance;

size_t below(size_t bound) { return chance() % bound; }

// Whether the input did something that none has done before.
bool run(const Bytes& input) {
  const Bytes exact = input;
  current = &input, is_new = false, previous = touched_count = 0;
  LLVMFuzzerTestOneInput(exact.data(), exact.size());
  for (size_t i = 0; i < touched_count; ++i) hits[touched[i]] = 0;
  return is_new;
}

void mutate(Bytes& input, const Bytes& other) {
  static const uint8_t kTelling[] = {0, 1, 2, 4, 0x08, 0x0a, 0x0d, 0x12, 0x1a, 0x7f, 0x80, 0xff, '|'};
  const size_t at = below(input.size() + 1), span = std::min(1 + below(12), input.size() - at);
  const size_t from = below(other.size() + 1), taken = below(other.size() - from + 1), before = input.size();
  const uint8_t byte = below(2) ? kTelling[below(sizeof kTelling)] : chance();
  switch (at == input.size() ? below(2) : below(6)) {
    case 0: input.insert(input.begin() + at, below(4) ? 1 : 1 + below(12), byte); break;
    case 1: input.insert(input.begin() + at, other.begin() + from, other.begin() + from + taken); break;
    case 2: input.erase(input.begin() + at, input.begin() + at + span); break;
    case 3: input[at] = byte; break;
    case 4: input[at] ^= 1 << below(8); break;
    case 5: input[at] += below(9) - 4; break;
  }
  // Mostly, the lengths that seem to enclose the change follow it, so that it is reached.
  if (below(4))
    for (size_t i = 1; i < at; ++i)
      if (input[i - 1] < 0x20 && (input[i - 1] & 7) == 2 && i + input[i] >= at && i + input[i] < before)
        input[i] += input.size() - before;
  input.resize(std::min(input.size(), kMostBytes));
}

void keep_find() {
  if (!current) return;
  std::ofstream(find_path, std::ios::binary).write(reinterpret_cast<const char*>(current->data()), current->size());
  std::cerr << "the input is in " << find_path << "\n";
}

}  // namespace

extern "C" __attribute__((no_sanitize("address", "undefined"))) void __sanitizer_cov_trace_pc() {
  const uintptr_t here = reinterpret_cast<uintptr_t>(__builtin_return_address(0)) -
                         reinterpret_cast<uintptr_t>(&LLVMFuzzerTestOneInput);
  const uint16_t edge = (here ^ previous) * 0x9E3779B97F4A7C15 >> 48;
  previous = here << 20;
  if (!hits[edge]) touched[touched_count++] = edge;
  hits[edge] += hits[edge] < 255;
  const uint8_t reached = 1 << (31 - __builtin_clz(hits[edge]));
  is_new |= !(seen[edge] & reached);
  seen[edge] |= reached;
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(std::stoi(arguments[1]));
  chance.seed(std::stoull(arguments[2]));
  find_path = arguments[3];
  std::vector<Bytes> corpus(1);
  for (std::string line; std::getline(std::cin, line);) {
    Bytes& input = corpus.emplace_back();
    for (size_t at = 0; at + 1 < line.size(); at += 2) input.push_back(std::stoi(line.substr(at, 2), nullptr, 16));
  }
  touched_count = 0, std::fill_n(hits, kEdges, 0);
  __sanitizer_set_death_callback(keep_find);
  for (const Bytes& input : corpus) run(input);
  size_t runs = 0;
  for (; std::chrono::steady_clock::now() < end; ++runs) {
    Bytes input = corpus[below(corpus.size())];
    for (size_t left = 1 + below(3); left > 0; --left) mutate(input, corpus[below(corpus.size())]);
    if (run(input)) corpus.push_back(input);
  }
  current = nullptr;
  std::cout << runs << " inputs, " << corpus.size() << " kept, " << kEdges - std::count(seen, seen + kEdges, 0)
            << " edges, no fault\n";
}
