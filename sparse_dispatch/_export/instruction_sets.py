"""Makes a package refuse to load on a CPU that could not run it, where it would die of SIGILL."""

from collections.abc import Iterable

_CREATE, _CREATE_UNCHECKED = "AOTInductorModelContainerCreateWithDevice", "sd_create_unchecked"

# For the top of Inductor's code, so that the loader finds our function under that name.
RENAMING = f"""#include <torch/csrc/inductor/aoti_runtime/interface.h>
extern "C" decltype({_CREATE}) {_CREATE_UNCHECKED};
#define {_CREATE} {_CREATE_UNCHECKED}"""


def check_source(flags: Iterable[str]) -> str:
    """For the compiler's `-m` flags. It must itself be compiled without them.

    It uses no template, of which the linker might keep a copy that has those instructions.
    """
    features = sorted({flag[2:] for flag in flags if flag.startswith("-m") and "=" not in flag})
    tests = "\n".join(
        f'  if (!__builtin_cpu_supports("{x}")) std::strcat(missing, " {x}");' for x in features
    )
    return f"""#include <cstdint>
#include <cstdio>
#include <cstring>
#include <stdexcept>
extern "C" int32_t {_CREATE_UNCHECKED}(void*, size_t, const char*, const char*);
extern "C" __attribute__((visibility("default")))
int32_t {_CREATE}(void* container, size_t models, const char* device, const char* folder) {{
  char missing[512] = "", message[1024];
{tests}
  if (!*missing) return {_CREATE_UNCHECKED}(container, models, device, folder);
  std::sprintf(message, "this package needs instructions that this CPU lacks:%s. Package the program "
      "again on this kind of machine, or with ATEN_CPU_CAPABILITY=avx2 or default", missing);
  throw std::runtime_error(message);
}}
"""
