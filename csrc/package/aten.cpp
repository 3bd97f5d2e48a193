// ATen's operators, by name. Its headers take seconds to compile, so only a package that needs this has it.
#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime.h"

namespace sd::package {
namespace {

// A handle is the address of an at::Tensor.
at::Tensor tensor_of(const View& x) { return *reinterpret_cast<at::Tensor*>(viewing(x).get()); }

c10::IValue value_of(const Argument& argument, const c10::Argument& parameter) {
  return std::visit(
      [&](const auto& x) -> c10::IValue {
        using X = std::decay_t<decltype(x)>;
        if constexpr (std::is_same_v<X, std::monostate>) {
          return {};
        } else if constexpr (std::is_same_v<X, View>) {
          return tensor_of(x);
        } else if constexpr (std::is_same_v<X, Views>) {
          c10::impl::GenericList list(parameter.type()->expectRef<c10::ListType>().getElementType());
          for (const auto& y : x) list.push_back(y.index() ? c10::IValue(tensor_of(std::get<View>(y))) : c10::IValue());
          return list;
        } else {
          // Python passes a number where the schema has a tensor.
          if constexpr (std::is_arithmetic_v<X>) {
            if (parameter.type()->kind() == c10::TypeKind::TensorType) {
              const int32_t dtype = static_cast<int32_t>(c10::CppTypeToScalarType<X>::value);
              const at::Tensor number = *reinterpret_cast<at::Tensor*>(empty(dtype, {}, {}).get());
              *number.mutable_data_ptr<X>() = x;
              number.unsafeGetTensorImpl()->set_wrapped_number(true);
              return number;
            }
          }
          return x;
        }
      },
      argument);
}

}  // namespace

std::vector<Tensor> call_aten(const char* name, const char* overload, const std::vector<Argument>& arguments) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  std::vector<c10::IValue> stack;
  for (const Argument& argument : arguments) stack.push_back(value_of(argument, op.schema().arguments()[stack.size()]));
  op.callBoxed(stack);
  std::vector<Tensor> results;
  for (const c10::IValue& x : stack) results.push_back(owning(reinterpret_cast<AtenTensorHandle>(new at::Tensor(x.toTensor()))));
  return results;
}

}  // namespace sd::package
