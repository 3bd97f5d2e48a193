// The memory of one launch. Each access is checked for bounds, alignment and races.
//
// Two accesses race if nothing orders them and the result depends on their order. Barriers order the warps of
// a program. A release and an acquire of one address order two programs. The lanes of a warp run in step.
#pragma once

#include <array>
#include <set>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "numbers.h"

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

constexpr u64 TABLES = 1ull << 61, LOCAL = 1ull << 62;  // addresses that the host does not use

struct Span {
  u64 begin, end;
};

struct Access {
  int program = -1, warp = 0, barriers = 0;  // that the program had passed
  uint32_t step = 0;                         // counts the instructions of the launch
  bool atomic = false;
};

class Memory {
 public:
  Access now;
  std::vector<Span> arguments;
  std::vector<uint8_t> tables, shared, local;

  void start_program() {
    std::fill(shared.begin(), shared.end(), 0xff);  // NaN, or -1
    shared_history.clear();
    acquired.clear();
  }

  void check_alignment(u64 address, int bytes) const {
    if (address % bytes) throw Fault("misaligned address");
  }

  u64 load(bool is_shared, u64 address, int bytes) {
    u64 value = 0;
    std::memcpy(&value, locate(is_shared, address, bytes, "load"), bytes);
    for (int i = 0; i < bytes && address < TABLES; ++i) {
      History& past = history(is_shared, address + i);
      if (past.changed && races(past.write)) throw race(is_shared, "a load and a store");
      // Programs run one after another, so one reader from an earlier program stands for them all.
      bool has_earlier = past.other_read.program >= 0 && past.other_read.program != now.program;
      if (!has_earlier && is_concurrent(past.read)) past.other_read = past.read;
      past.read = now;
    }
    return value;
  }

  void store(bool is_shared, u64 address, int bytes, u64 value) {
    uint8_t* target = locate(is_shared, address, bytes, "store");
    bool changes = std::memcmp(target, &value, bytes);
    std::memcpy(target, &value, bytes);
    for (int i = 0; i < bytes && address < TABLES; ++i) {
      History& past = history(is_shared, address + i);
      bool by_another_lane = past.write.step == now.step && !now.atomic;
      if (changes && (by_another_lane || races(past.write))) throw race(is_shared, "two stores");
      if (changes && (races(past.read) || races(past.other_read)))
        throw race(is_shared, "a load and a store");
      if (changes || !past.changed) past.write = now;
      past.changed |= changes;
    }
  }

  void release(u64 address) { releases[{now.program, address}] = now; }
  void acquire(u64 address) { acquired.insert(address); }

 private:
  struct History {
    Access write, read, other_read;
    bool changed = false;
  };
  static constexpr u64 PAGE = 256;
  std::unordered_map<u64, std::array<History, PAGE>> global_history, shared_history;
  std::map<std::pair<int, u64>, Access> releases;
  std::set<u64> acquired;

  History& history(bool is_shared, u64 address) {
    return (is_shared ? shared_history : global_history)[address / PAGE][address % PAGE];
  }

  static Fault race(bool is_shared, std::string what) {
    return Fault("race between " + what + (is_shared ? " in shared memory" : ""));
  }

  static bool precedes(Access a, Access b) {
    return a.barriers < b.barriers || (a.warp == b.warp && a.step <= b.step);
  }

  bool is_concurrent(Access other) const {
    return other.program >= 0 && (other.program != now.program || !precedes(other, now));
  }

  bool races(Access other) const {
    if (!is_concurrent(other) || (other.atomic && now.atomic)) return false;
    return other.program == now.program || std::none_of(acquired.begin(), acquired.end(), [&](u64 address) {
      auto found = releases.find({other.program, address});
      return found != releases.end() && precedes(other, found->second);
    });
  }

  uint8_t* locate(bool is_shared, u64 address, u64 bytes, const char* verb) {
    check_alignment(address, bytes);
    auto within = [&](u64 begin, u64 size) {
      return address >= begin && size >= bytes && address - begin <= size - bytes;
    };
    if (is_shared) {
      if (within(0, shared.size())) return &shared[address];
      throw Fault(verb + std::string(" out of bounds in shared memory"));
    }
    for (Span span : arguments)
      if (within(span.begin, span.end - span.begin)) return reinterpret_cast<uint8_t*>(address);
    if (within(TABLES, tables.size())) return &tables[address - TABLES];
    if (within(LOCAL, local.size())) return &local[address - LOCAL];
    throw Fault(verb + std::string(" out of bounds"));
  }
};
