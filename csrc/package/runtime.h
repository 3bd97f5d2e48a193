// What the generated functions of a package call, in place of Python; see Note [Recorded operators].
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <any>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace sd::package {

using Tensor = std::shared_ptr<AtenTensorOpaque>;
using Numbers = std::vector<int64_t>;

// Memory that something else keeps alive.
struct View {
  int64_t address;
  int32_t dtype;
  Numbers sizes, strides;
};

// Each {} in the message stands for the next number.
[[noreturn]] void fail(std::string message, const Numbers& numbers = {});

inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
inline int64_t bit_length(int64_t a) { return a ? 64 - __builtin_clzll(a < 0 ? -a : a) : 0; }
int64_t thread_count();

inline int64_t launch(int (*kernel)(const void*), std::initializer_list<int64_t> fields) {
  return kernel(fields.begin());
}

inline Tensor borrowed(AtenTensorHandle tensor) { return Tensor(Tensor(), tensor); }
AtenTensorHandle result(const Tensor& whole, const Numbers& sizes, const Numbers& strides, int64_t offset);
Tensor empty(int32_t dtype, const Numbers& sizes, const Numbers& strides);
Tensor viewing(const View&);
Tensor owning(AtenTensorHandle);
int64_t address(const Tensor&);
int64_t size(const Tensor&, int64_t dim);
int64_t copy(const View& to, const View& from);
int64_t fill(const View&, double value);
// The tensor itself, or a copy if its strides are not these.
Tensor with_strides(const Tensor&, const Numbers& strides);

// Any ATen operator, by the dispatcher. It returns the tensors among the results.
using Views = std::vector<std::variant<std::monostate, View>>;
using Argument = std::variant<std::monostate, bool, int64_t, double, std::string, Numbers, View, Views>;
std::vector<Tensor> call_aten(const char* name, const char* overload, const std::vector<Argument>&);

// Checked copies, as in lowering/kernels/index_checks.py. `problem` takes a bad id and its position.
Tensor checked_ids(const View&, int64_t size, int32_t dtype, bool from_end, const std::function<void(int64_t, int64_t)>& problem);
Tensor checked_offsets(const View&, int64_t size, int64_t nnz, const std::string& name, int32_t dtype);

// As in lowering/kernels/axis.py, with 32-bit arrays. The latest are kept, and serve again for equal indices.
class CheckedAxis;
using Axis = std::shared_ptr<CheckedAxis>;
extern const int64_t kMostAxes;
Axis axis_of(const View& indices, int64_t size, int64_t nnz, bool compressed, const std::string& name, bool from_end);
Tensor stored(const Axis&, int32_t dtype);
Tensor ids(const Axis&);
bool in_order(const Axis&);
Tensor offsets(const Axis&);
Tensor order(const Axis&);
int64_t longest_group(const Axis&);
Tensor grouped_ids(const Axis&, const Axis& other);

// Computes something from axes alone, once. Later calls pass through the same code, whose steps then do
// nothing but return what they returned at first.
class Derivation {
 public:
  using Steps = std::vector<std::any>;
  Derivation(std::string key, std::vector<Axis> axes);

  template <class Step>
  auto operator()(const Step& step) {
    using Value = decltype(step());
    if (!found_) return std::any_cast<Value>(steps_.emplace_back(step()));
    const Value* value = std::any_cast<Value>(&found_->at(next_++));
    return value ? *value : Value{};
  }

  // Of the steps' values, only numbers and these are kept.
  void finish(std::initializer_list<Tensor> results);

 private:
  const std::string key_;
  const std::vector<Axis> axes_;
  std::shared_ptr<const Steps> found_;
  Steps steps_;
  size_t next_ = 0;
};

}  // namespace sd::package
