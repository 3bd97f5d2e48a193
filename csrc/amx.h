// Intel's matrix instructions. They are written out, because their intrinsics need flags for the whole file,
// and do not tell the compiler which memory they touch.
#pragma once

#include <cstdint>

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace sd {

struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t bytes_in_a_row[16] = {};
  uint8_t rows[16] = {};
};

#if defined(__x86_64__) && defined(__linux__)
struct Amx {
  // Linux refuses on a CPU without them, so a package that was built with them runs there too.
  static bool is_available() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    static const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return is_granted;
  }

  static void configure(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes) : "memory"); }
  static void release() { asm volatile("tilerelease" : : : "memory"); }

  template <int Tile>
  static void load(const void* source, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(Tile) : "memory");
  }

  template <int Tile>
  static void store(void* target, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(stride), "i"(Tile) : "memory");
  }

  // Sums[i][j] += Left[i][2k] * Right[k][2j] + Left[i][2k + 1] * Right[k][2j + 1], from bfloat16 to float.
  template <int Sums, int Left, int Right>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
};
#endif

}  // namespace sd
