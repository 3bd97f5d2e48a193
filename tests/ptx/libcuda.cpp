// As much of the CUDA driver as Triton calls. A module is a listing from assembler.py. A launch runs before it
// returns: its programs one by one, and their warps from barrier to barrier, both in shuffled order.
#include <atomic>
#include <numeric>
#include <random>

#include "instructions.h"

namespace {

constexpr int SUCCESS = 0, FAILURE = 719, FINISHED = -1;
constexpr uint32_t MOST_STEPS = 1 << 24;  // of a warp between barriers

struct Kernel {
  std::string name;
  size_t registers, local_bytes;
  std::vector<int> tables;
  std::vector<std::pair<int, u64>> constants;
  std::vector<Instruction> code;
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
};

std::istream& operator>>(std::istream& in, std::pair<int, u64>& constant) {
  return in >> constant.first >> constant.second;
}

std::istream& operator>>(std::istream& in, Instruction& instruction);

template <class Item>
std::istream& operator>>(std::istream& in, std::vector<Item>& items) {
  size_t count = 0;
  in >> count;
  items.resize(count);
  for (Item& item : items) in >> item;
  return in;
}

std::istream& operator>>(std::istream& in, Instruction& x) {
  return in >> x.line >> x.opcode >> x.guard >> x.negated >> x.operands;
}

thread_local std::string last_error;
thread_local std::vector<Span> next_arguments;
thread_local std::mt19937 generator;
std::atomic<u64> warp_instructions;
bool kernels_run = true;

Fault at(const Instruction& instruction, std::string problem) {
  return Fault(problem + ", at " + instruction.opcode + " on line " + std::to_string(instruction.line));
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Returns the barrier that the warp reached, or FINISHED. Lanes that a branch parts run in turn, the earliest
// first, and join where they meet.
int run_to_barrier(const Kernel& kernel, Warp& warp) {
  auto must_wait = [&](int next) {
    Flow flow = kernel.code[next].flow;
    return flow == Flow::collective || flow == Flow::barrier;
  };
  for (uint32_t steps = 0; !warp.paths.empty();) {
    auto path = warp.paths.begin();
    while (warp.paths.size() > 1 && must_wait(path->first))
      if (++path == warp.paths.end()) throw at(kernel.code[warp.paths.begin()->first], "lanes diverge");
    auto [next, lanes] = std::pair<int, uint32_t>(*path);
    warp.paths.erase(path);
    do {
      const Instruction& instruction = kernel.code[next++];
      if (++steps > MOST_STEPS) throw at(instruction, "endless loop");
      warp.active = 0;
      for (int lane = 0; lane < 32; ++lane)
        warp.active |= uint32_t((warp[instruction.guard][lane] & 1) != instruction.negated) << lane;
      warp.active &= lanes;
      warp.memory->now.step++;
      warp.memory->now.atomic = false;
      if (!warp.active) continue;
      if (instruction.rounding != FE_TONEAREST) std::fesetround(instruction.rounding);
      try {
        instruction.run(warp);
      } catch (const Fault& fault) {
        throw at(instruction, fault.what());
      }
      if (instruction.rounding != FE_TONEAREST) std::fesetround(FE_TONEAREST);
      if (instruction.flow == Flow::barrier) return warp.paths[next] = lanes, next - 1;
      if (instruction.flow == Flow::branch) warp.paths[warp[instruction.operands[0]][0]] |= warp.active;
      if (instruction.flow == Flow::branch || instruction.flow == Flow::exit) lanes &= ~warp.active;
    } while (lanes && warp.paths.empty());
    if (lanes) warp.paths[next] |= lanes;
  }
  return FINISHED;
}

void run_program(const Kernel& kernel, std::vector<Warp>& warps, Memory& memory) {
  memory.start_program();
  for (memory.now.barriers = 0;; ++memory.now.barriers) {
    std::set<int> reached;
    for (int number : shuffled(warps.size())) {
      memory.now.warp = number;
      reached.insert(run_to_barrier(kernel, warps[number]));
    }
    if (reached.size() > 1) throw at(kernel.code[*reached.rbegin()], "warps diverge");
    if (reached.count(FINISHED)) return;
    if (memory.now.barriers > int(MOST_STEPS / 16)) throw at(kernel.code[*reached.begin()], "endless loop");
  }
}

void run_grid(const Kernel& kernel, const LaunchConfig& config, void** parameters) {
  Memory memory;
  u64 local_bytes = (kernel.local_bytes + 15) / 16 * 16;
  memory.arguments = std::move(next_arguments);
  memory.tables.assign(kernel.tables.begin(), kernel.tables.end());
  memory.shared.resize(config.shared_bytes);
  memory.local.resize(local_bytes * config.block[0]);

  Lanes unset;
  unset.fill(~0ull);
  Warp first{std::vector<Lanes>(kernel.registers, unset), {}, 0, &memory, parameters, local_bytes};
  for (auto [number, value] : kernel.constants) first[number].fill(value);
  for (int axis : {0, 1, 2}) {
    first[TID + axis].fill(0);
    first[NTID + axis].fill(config.block[axis]);
    first[NCTAID + axis].fill(config.grid[axis]);
  }
  std::iota(first[LANEID].begin(), first[LANEID].end(), 0);
  std::vector<Warp> warps(config.block[0] / 32, first);
  for (size_t number = 0; number < warps.size(); ++number) {
    warps[number][WARPID].fill(number);
    std::iota(warps[number][TID].begin(), warps[number][TID].end(), number * 32);
  }

  for (int program : shuffled(config.grid[0] * config.grid[1] * config.grid[2])) {
    for (Warp& warp : warps) {
      for (unsigned axis = 0, rest = program; axis < 3; rest /= config.grid[axis++])
        warp[CTAID + axis].fill(rest % config.grid[axis]);
      warp.paths = {{0, ~0u}};
    }
    memory.now.program = program;
    run_program(kernel, warps, memory);
  }
  warp_instructions += memory.now.step;
}

template <class Work>
int status_of(const Kernel& kernel, Work work) {
  try {
    work();
    return SUCCESS;
  } catch (const Fault& fault) {
    last_error = kernel.name + ": " + fault.what();
    return FAILURE;
  }
}

}  // namespace

extern "C" {

// For driver.py.
void allow_access(const Span* spans, int count) { next_arguments.assign(spans, spans + count); }
void seed_order(unsigned seed) { generator.seed(seed); }
void run_kernels(bool run) { kernels_run = run; }
u64 count_warp_instructions() { return warp_instructions; }

int cuModuleLoadData(Kernel** module, const char* listing) {
  Kernel& kernel = *(*module = new Kernel);
  std::istringstream in(listing);
  in >> kernel.registers >> kernel.local_bytes >> kernel.tables >> kernel.constants >> kernel.code;
  return SUCCESS;
}

int cuModuleGetFunction(Kernel** function, Kernel* module, const char* name) {
  (*function = module)->name = name;
  return status_of(*module, [&] {
    for (Instruction& instruction : module->code) try {
      Decoder(instruction).decode();
    } catch (const Fault& fault) {
      throw at(instruction, fault.what());
    }
  });
}

int cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** parameters, void**) {
  return kernels_run ? status_of(*kernel, [&] { run_grid(*kernel, *config, parameters); }) : SUCCESS;
}

int cuModuleUnload(Kernel* module) { return delete module, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = last_error.c_str(), SUCCESS; }
int cuCtxGetCurrent(void** context) { return *context = &kernels_run, SUCCESS; }
int cuPointerGetAttribute(u64* value, int, u64 pointer) { return *value = pointer, SUCCESS; }

int cuFuncGetAttribute(int* value, int attribute, Kernel*) {
  constexpr int MAX_THREADS_PER_BLOCK = 0;
  return *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0, SUCCESS;
}

// Those of an H100.
int cuDeviceGetAttribute(int* value, int attribute, int) {
  enum { WARP_SIZE = 10, REGISTERS = 12, PROCESSORS = 16, MAJOR = 75, SHARED_BYTES = 97 };
  std::map<int, int> values = {
      {WARP_SIZE, 32}, {REGISTERS, 65536}, {PROCESSORS, 132}, {MAJOR, 9}, {SHARED_BYTES, 232448}};
  return *value = values[attribute], SUCCESS;
}

int cuDeviceGet(int* device, int) { return *device = 0, SUCCESS; }
int cuFuncSetAttribute() { return SUCCESS; }
int cuFuncSetCacheConfig() { return SUCCESS; }

// Triton links to these, and no launch needs them.
#define MISSING(name) \
  int name() { return last_error = #name " is not emulated", FAILURE; }
MISSING(cuCtxGetDevice)
MISSING(cuCtxGetLimit)
MISSING(cuCtxSetCurrent)
MISSING(cuCtxSetLimit)
MISSING(cuDevicePrimaryCtxRetain)
MISSING(cuDriverGetVersion)
MISSING(cuPointerGetAttributes)
MISSING(cuStreamIsCapturing)
}
