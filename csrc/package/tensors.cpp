// Tensors, through torch's stable C interface.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <stdexcept>

#include "runtime.h"

namespace sd::package {
namespace {

void succeed(AOTITorchError status, const char* action) {
  if (status != AOTI_TORCH_SUCCESS) fail(std::string("torch could not ") + action);
}

View view_of(AtenTensorHandle tensor) {
  int64_t dims, *sizes, *strides;
  int32_t dtype;
  succeed(aoti_torch_get_dim(tensor, &dims) | aoti_torch_get_sizes(tensor, &sizes) |
              aoti_torch_get_strides(tensor, &strides) | aoti_torch_get_dtype(tensor, &dtype),
          "describe a tensor");
  return {0, dtype, Numbers(sizes, sizes + dims), Numbers(strides, strides + dims)};
}

bool has_strides(const View& x, const Numbers& strides) {
  if (std::count(x.sizes.begin(), x.sizes.end(), 0)) return true;
  for (size_t dim = 0; dim < strides.size(); ++dim)
    if (x.sizes[dim] > 1 && x.strides[dim] != strides[dim]) return false;
  return true;
}

std::string listed(const Numbers& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "(" + text + ")";
}

}  // namespace

void fail(std::string message, const Numbers& numbers) {
  for (const int64_t number : numbers) message.replace(message.find("{}"), 2, std::to_string(number));
  throw std::runtime_error(message);
}

int64_t thread_count() {
  uint32_t count;
  succeed(torch_get_num_threads(&count), "count its threads");
  return count;
}

Tensor owning(AtenTensorHandle tensor) { return Tensor(tensor, aoti_torch_delete_tensor_object); }

// AOTInductor takes it on trust that an input is like its example, and indices are often transposed views.
// Returns a copy with the example's strides, or null if there is no need. `layout` has the sizes and the strides.
extern "C" AtenTensorHandle sd_like_example(AtenTensorHandle input, int64_t number, int32_t dtype, int64_t dims,
                                            const int64_t* layout, bool is_written) {
  const View given = view_of(input);
  const Numbers sizes(layout, layout + dims), strides(layout + dims, layout + 2 * dims);
  if (given.dtype != dtype) fail("input {} has another dtype than the package's example", {number});
  if (given.sizes != sizes) fail("input {} must have shape " + listed(sizes) + ", not " + listed(given.sizes), {number});
  if (has_strides(given, strides)) return nullptr;
  if (is_written || std::count(strides.begin(), strides.end(), 0))
    fail("input {} must have strides " + listed(strides) + ", not " + listed(given.strides), {number});
  int32_t device, index;
  AtenTensorHandle copy;
  succeed(aoti_torch_get_device_type(input, &device) | aoti_torch_get_device_index(input, &index), "find a device");
  succeed(aoti_torch_empty_strided(dims, layout, layout + dims, dtype, device, index, &copy), "allocate a copy of an input");
  succeed(aoti_torch_copy_(copy, input, false), "copy an input");
  return copy;
}

AtenTensorHandle result(const Tensor& whole, const Numbers& sizes, const Numbers& strides, int64_t offset) {
  AtenTensorHandle view;
  succeed(aoti_torch__reinterpret_tensor(whole.get(), sizes.size(), sizes.data(), strides.data(), offset, &view),
          "view a tensor");
  return view;
}

Tensor empty(int32_t dtype, const Numbers& sizes, const Numbers& strides) {
  AtenTensorHandle tensor;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, aoti_torch_device_type_cpu(), -1, &tensor))
    fail("there is no memory for a tensor of shape " + listed(sizes));
  return owning(tensor);
}

Tensor viewing(const View& x) {
  if (!x.address) return empty(x.dtype, x.sizes, x.strides);  // it has no elements
  AtenTensorHandle tensor;
  succeed(aoti_torch_create_tensor_from_blob(reinterpret_cast<void*>(x.address), x.sizes.size(), x.sizes.data(),
                                             x.strides.data(), 0, x.dtype, aoti_torch_device_type_cpu(), -1, &tensor),
          "view memory");
  return owning(tensor);
}

int64_t address(const Tensor& tensor) {
  void* data = nullptr;
  if (tensor) succeed(aoti_torch_get_data_ptr(tensor.get(), &data), "find a tensor's memory");
  return reinterpret_cast<int64_t>(data);
}

int64_t size(const Tensor& tensor, int64_t dim) { return view_of(tensor.get()).sizes[dim]; }

int64_t copy(const View& to, const View& from) {
  succeed(aoti_torch_copy_(viewing(to).get(), viewing(from).get(), false), "copy a tensor");
  return 0;
}

int64_t fill(const View& x, double value) {
  succeed(aoti_torch_cpu_fill__Scalar(viewing(x).get(), value), "fill a tensor");
  return 0;
}

Tensor with_strides(const Tensor& tensor, const Numbers& strides) {
  const View x = view_of(tensor.get());
  if (has_strides(x, strides)) return tensor;
  const Tensor result = empty(x.dtype, x.sizes, strides);
  succeed(aoti_torch_copy_(result.get(), tensor.get(), false), "copy a tensor");
  return result;
}

}  // namespace sd::package
