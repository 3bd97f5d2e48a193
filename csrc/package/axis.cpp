// Checked indices, and what is derived from them; see Note [Owned and borrowed indices].
#include <algorithm>
#include <mutex>
#include <optional>

#include "../copy_indices.h"
#include "../expand_offsets.h"
#include "../group_ids.h"
#include "../same_indices.h"
#include "../sort_keys.h"
#include "runtime.h"

namespace sd::package {
namespace {

constexpr int64_t kMostCounted = 1 << 16;  // as in lowering/kernels/indices.py

template <class From, class To, bool kAreOffsets = false>
struct Copying {
  using Original = From;
  using Copy = To;
  static constexpr bool kOffsets = kAreOffsets;
};

struct Narrow {
  using Offset = int32_t;
  using Id = int32_t;
  using Key = int32_t;
  using Position = int32_t;
  static constexpr int kDigitBits = 11;
};

template <class T>
Tensor list_of(int64_t count) {
  return empty(sizeof(T) == 8 ? aoti_torch_dtype_int64() : aoti_torch_dtype_int32(), {count}, {1});
}

template <class T = int32_t>
T* data(const Tensor& tensor) { return reinterpret_cast<T*>(address(tensor)); }

// Calls visit with a value of the index type.
template <class Visit>
auto with_type(int32_t dtype, const Visit& visit) {
  return dtype == aoti_torch_dtype_int64() ? visit(int64_t()) : visit(int32_t());
}

int64_t element(const View& x, int64_t k) {
  return with_type(x.dtype, [&](auto id) -> int64_t { return reinterpret_cast<decltype(id)*>(x.address)[k * x.strides[0]]; });
}

// Null unless all lie in [0, bound), and offsets do not decrease.
template <bool kOffsets>
Tensor copy_if_valid(View x, int64_t bound, int32_t dtype) {
  const int64_t count = x.sizes[0];
  const Tensor result = empty(dtype, {count}, {1}), whole = x.strides[0] == 1 ? Tensor() : with_strides(viewing(x), {1});
  const bool valid = with_type(x.dtype, [&](auto from) {
    return with_type(dtype, [&](auto to) {
      const auto* source = reinterpret_cast<decltype(from)*>(whole ? address(whole) : x.address);
      using Config = Copying<decltype(from), decltype(to), kOffsets>;
      return CopyIndices<Config>{source, data<decltype(to)>(result), count, bound, thread_count()}.run();
    });
  });
  return valid ? result : Tensor();
}

template <class T>
class Lazy {
 public:
  template <class Compute>
  const T& operator()(const Compute& compute) {
    const std::lock_guard lock(mutex_);
    if (!value_) value_ = compute();
    return *value_;
  }

 private:
  std::mutex mutex_;
  std::optional<T> value_;
};

struct Grouping {
  Tensor offsets, order;
};

struct Derived {
  std::string key;
  std::vector<std::weak_ptr<CheckedAxis>> axes;
  std::shared_ptr<const Derivation::Steps> steps;
};

std::mutex shared;  // for `recent`, and each axis's `derived`

}  // namespace

class CheckedAxis {
 public:
  CheckedAxis(Tensor stored, int64_t size, int64_t nnz, bool compressed)
      : stored(stored), size(size), nnz(nnz), compressed(compressed) {}

  const Tensor stored;
  const int64_t size, nnz;
  const bool compressed;
  int64_t wide_address = 0;
  Lazy<Tensor> wide, ids;
  Lazy<bool> in_order;
  Lazy<Grouping> grouping;
  Lazy<int64_t> longest_group;
  std::vector<Derived> derived;

  int64_t length() const { return compressed ? size + 1 : nnz; }

  bool is_at(const View& x) const {
    return x.strides[0] == 1 && (x.address == address(stored) || x.address == __atomic_load_n(&wide_address, __ATOMIC_RELAXED));
  }

  bool holds(const View& x) const {
    return with_type(x.dtype, [&](auto id) {
      const auto* given = reinterpret_cast<decltype(id)*>(x.address);
      return SameIndices<Copying<decltype(id), int32_t>>{given, data(stored), x.strides[0], length(), thread_count()}.run();
    });
  }
};

Tensor checked_ids(const View& x, int64_t size, int32_t dtype, bool from_end, const std::function<void(int64_t, int64_t)>& problem) {
  if (Tensor copy = copy_if_valid<false>(x, size, dtype)) return copy;
  const Tensor result = empty(dtype, x.sizes, {1});
  with_type(dtype, [&](auto to) {
    auto* ids = data<decltype(to)>(result);
    for (int64_t k = 0; k < x.sizes[0]; ++k) {
      const int64_t id = element(x, k);
      if (id < -size * from_end || id >= size) problem(id, k);
      ids[k] = id < 0 ? id + size : id;
    }
  });
  return result;
}

Tensor checked_offsets(const View& x, int64_t size, int64_t nnz, const std::string& name, int32_t dtype) {
  if (size < 0 || x.sizes[0] != size + 1)
    fail("{} " + name + "s need {} " + name + " offsets, but there are {}", {size, size + 1, x.sizes[0]});
  if (element(x, 0)) fail(name + " offsets must start at 0, but start at {}", {element(x, 0)});
  const Tensor copy = copy_if_valid<true>(x, nnz + 1, dtype);
  if (copy && element(x, size) == nnz) return copy;
  for (int64_t k = 0; k < size; ++k) {
    const int64_t start = element(x, k), end = element(x, k + 1);
    if (end < start) fail(name + " offsets must not decrease, but go from {} to {} at " + name + " {}", {start, end, k});
  }
  fail(name + " offsets must end at the number of entries, {}, but end at {}", {nnz, element(x, size)});
}

Axis axis_of(const View& x, int64_t size, int64_t nnz, bool compressed, const std::string& name, bool from_end) {
  if (std::max(size, nnz) > INT32_MAX) fail("a package takes fewer than 2**31 " + name + "s and entries, not {} and {}", {size, nnz});
  if (!compressed && x.sizes[0] != nnz) fail("there are {} " + name + " indices for {} entries", {x.sizes[0], nnz});
  static std::vector<Axis> recent;  // made here, as loading must run no instruction that is not checked for yet
  std::vector<Axis> alike;
  {
    const std::lock_guard lock(shared);
    std::copy_if(recent.begin(), recent.end(), std::back_inserter(alike), [&](const Axis& a) {
      return a->size == size && a->nnz == nnz && a->compressed == compressed && a->length() == x.sizes[0];
    });
  }
  auto found = std::find_if(alike.begin(), alike.end(), [&](const Axis& a) { return a->is_at(x); });
  if (found == alike.end()) found = std::find_if(alike.begin(), alike.end(), [&](const Axis& a) { return a->holds(x); });
  const auto copied = [&] {
    if (compressed) return checked_offsets(x, size, nnz, name, aoti_torch_dtype_int32());
    return checked_ids(x, size, aoti_torch_dtype_int32(), from_end, [&](int64_t id, int64_t k) {
      fail(name + " index {} (entry {}) is out of range for a dimension of size {}", {id, k, size});
    });
  };
  const Axis axis = found != alike.end() ? *found : std::make_shared<CheckedAxis>(copied(), size, nnz, compressed);
  const std::lock_guard lock(shared);
  recent.erase(std::remove(recent.begin(), recent.end(), axis), recent.end());
  recent.insert(recent.begin(), axis);
  recent.resize(std::min<size_t>(recent.size(), kMostAxes));
  return axis;
}

Tensor stored(const Axis& a, int32_t dtype) {
  if (dtype == aoti_torch_dtype_int32()) return a->stored;
  return a->wide([&] {
    const Tensor wide = list_of<int64_t>(a->length());
    std::copy_n(data(a->stored), a->length(), data<int64_t>(wide));
    __atomic_store_n(&a->wide_address, address(wide), __ATOMIC_RELAXED);
    return wide;
  });
}

Tensor ids(const Axis& a) {
  if (!a->compressed) return a->stored;
  return a->ids([&] {
    const Tensor ids = list_of<int32_t>(a->nnz);
    ExpandOffsets<Narrow>{data(a->stored), data(ids), a->size, thread_count()}.run();
    return ids;
  });
}

bool in_order(const Axis& a) {
  return a->compressed || a->in_order([&] { return std::is_sorted(data(a->stored), data(a->stored) + a->nnz); });
}

static const Grouping& grouping(const Axis& a) {
  return a->grouping([&]() -> Grouping {
    if (a->compressed) return {a->stored, {}};
    const int64_t nnz = a->nnz, size = a->size, threads = thread_count();
    const Grouping result{list_of<int32_t>(size + 1), in_order(a) ? Tensor() : list_of<int32_t>(nnz)};
    int32_t *keys = data(a->stored), *offsets = data(result.offsets);
    if (nnz + size <= kMostCounted) return GroupIds<Narrow>{keys, offsets, data(result.order), nnz, size}.run(), result;
    const Tensor sorted = result.order ? list_of<int32_t>(nnz) : a->stored;
    if (result.order) {
      const Tensor scratch = list_of<int64_t>(2 * nnz), cursors = list_of<int64_t>(threads << Narrow::kDigitBits);
      SortKeys<Narrow>{keys, data(sorted), data(result.order), data<uint64_t>(scratch), data<int64_t>(cursors),
                       nnz, bit_length(std::max<int64_t>(size - 1, 1)), bit_length(nnz), threads}.run();
    }
    keys = data(sorted);
    const int64_t tasks = task_count(nnz + size, 1 << 16, threads);
    parallel_for(tasks, threads, [=](int64_t task) {
      int64_t group = (size + 1) * task / tasks, k = std::lower_bound(keys, keys + nnz, group) - keys;
      for (; group < (size + 1) * (task + 1) / tasks; ++group) {
        while (k < nnz && keys[k] < group) ++k;
        offsets[group] = k;
      }
    });
    return result;
  });
}

Tensor offsets(const Axis& a) { return grouping(a).offsets; }
Tensor order(const Axis& a) { return grouping(a).order; }

int64_t longest_group(const Axis& a) {
  return a->longest_group([&] {
    const int32_t* starts = data(offsets(a));
    int32_t longest = 0;
    for (int64_t group = 0; group < a->size; ++group) longest = std::max(longest, starts[group + 1] - starts[group]);
    return longest;
  });
}

Tensor grouped_ids(const Axis& a, const Axis& other) {
  Derivation once("ids", {a, other});
  const Tensor result = once([&] {
    const Tensor grouped = list_of<int32_t>(a->nnz);
    const int32_t *from = data(ids(other)), *places = data(order(a));
    const int64_t nnz = a->nnz, threads = thread_count(), tasks = task_count(nnz, 1 << 15, threads);
    parallel_for(tasks, threads, [=, to = data(grouped)](int64_t task) {
      for (int64_t k = nnz * task / tasks; k < nnz * (task + 1) / tasks; ++k) to[k] = from[places[k]];
    });
    return grouped;
  });
  once.finish({result});
  return result;
}

Derivation::Derivation(std::string key, std::vector<Axis> axes) : key_(key), axes_(axes) {
  const std::lock_guard lock(shared);
  const auto is_same = [](const Axis& a, const std::weak_ptr<CheckedAxis>& b) { return a == b.lock(); };
  for (const Derived& x : axes[0]->derived)
    if (x.key == key && std::equal(axes.begin(), axes.end(), x.axes.begin(), x.axes.end(), is_same)) found_ = x.steps;
}

void Derivation::finish(std::initializer_list<Tensor> results) {
  if (found_) return;
  for (std::any& value : steps_) {
    const Tensor* tensor = std::any_cast<Tensor>(&value);
    if (tensor ? !std::count(results.begin(), results.end(), *tensor) : !std::any_cast<int64_t>(&value)) value.reset();
  }
  const auto is_stale = [](const Derived& x) {
    return std::any_of(x.axes.begin(), x.axes.end(), [](const auto& axis) { return axis.expired(); });
  };
  const std::lock_guard lock(shared);
  auto& derived = axes_[0]->derived;
  derived.erase(std::remove_if(derived.begin(), derived.end(), is_stale), derived.end());
  derived.push_back({key_, {axes_.begin(), axes_.end()}, std::make_shared<const Steps>(std::move(steps_))});
}

}  // namespace sd::package
