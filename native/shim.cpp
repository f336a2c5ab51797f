// torch's Functionalize kernel for an in-place op first runs the op on meta tensors, often in
// Python, only to see whether it raises. This override skips that run for plainly valid calls on
// XLA tensors and hands every other call to torch's kernel.

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checks.h"
#include "ops.h"
#include "stock_kernel.h"

namespace xla_optim {
namespace {

namespace functional = at::functionalization::impl;

constexpr auto kKey = c10::DispatchKey::Functionalize;

std::atomic<bool> enabled{false};
std::atomic<uint64_t> fast_path_calls{0};

// Brings a tensor up to date with its aliases and takes off the functional wrapper.
at::Tensor unwrap(const at::Tensor& tensor) {
  if (!functional::isFunctionalTensor(tensor)) {
    return tensor;
  }
  functional::sync(tensor);
  return functional::from_functional_tensor(tensor);
}

void unwrap_in_place(c10::IValue& argument) {
  if (argument.isTensor()) {
    argument = unwrap(argument.toTensor());
  } else if (argument.isTensorList()) {
    c10::List<at::Tensor> tensors;  // A new list: the caller may still hold the old one.
    tensors.reserve(argument.toListRef().size());
    for (const auto& tensor : argument.toListRef()) {
      tensors.push_back(unwrap(tensor.toTensor()));
    }
    argument = std::move(tensors);
  }
}

// Makes `result` the value of `target` and of its aliases. Takes tensors or lists of them.
template <typename Tensors>
void commit(const Tensors& target, const Tensors& result) {
  const auto before = functional::from_functional_tensor(target);
  functional::replace_(target, result);
  functional::commit_update(target);
  functional::sync(target);
  // Carries over the sharding and lets XLA reuse the old buffer for the new value.
  functional::propagate_xla_data_direct(before, functional::from_functional_tensor(target));
}

class InPlaceKernel final : public c10::OperatorKernel {
 public:
  InPlaceKernel(const c10::OperatorHandle& op, c10::OperatorHandle out_of_place, Operands operands)
      : stock_(current_kernel(op, kKey)),
        out_of_place_(std::move(out_of_place)),
        operands_(operands),
        argument_count_(op.schema().arguments().size()),
        checked_count_(argument_count_ -
                       (op.schema().arguments().back().name() == "non_blocking")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, argument_count_);
    if (!enabled.load(std::memory_order_relaxed) || !goes_straight_to_xla(keys) ||
        !is_plainly_valid(arguments.slice(0, checked_count_), operands_)) {
      stock_.callBoxed(op, keys, stack);
      return;
    }
    fast_path_calls.fetch_add(1, std::memory_order_relaxed);

    c10::IValue self = arguments.front();
    std::for_each(stack->end() - static_cast<std::ptrdiff_t>(argument_count_), stack->end(),
                  unwrap_in_place);
    {
      const at::AutoDispatchSkipFunctionalize guard;
      out_of_place_.callBoxed(stack);
    }
    const c10::IValue result = torch::jit::pop(*stack);
    if (self.isTensor()) {
      commit(self.toTensor(), result.toTensor());
      stack->push_back(std::move(self));
    } else {  // A _foreach_ op returns nothing.
      const auto targets = self.toTensorVector();
      const auto results = result.toTensorVector();
      commit<at::ITensorListRef>(targets, results);
    }
  }

 private:
  // False under a dispatch mode or a functorch transform, and so under torch.compile's tracing.
  static bool goes_straight_to_xla(c10::DispatchKeySet keys) {
    return !keys.has(c10::DispatchKey::Python) &&
           !keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
  }

  c10::KernelFunction stock_;
  c10::OperatorHandle out_of_place_;
  Operands operands_;
  size_t argument_count_;
  size_t checked_count_;  // Leaves out copy_'s flag, which no value makes invalid.
};

bool take_same_arguments(const c10::FunctionSchema& a, const c10::FunctionSchema& b) {
  return std::equal(a.arguments().begin(), a.arguments().end(), b.arguments().begin(),
                    b.arguments().end(), [](const c10::Argument& x, const c10::Argument& y) {
                      return x.name() == y.name() && *x.type() == *y.type();
                    });
}

// Overload names do not pair up: pow_.Scalar goes with pow.Tensor_Scalar, not with pow.Scalar.
std::optional<c10::OperatorHandle> find_out_of_place(const c10::OperatorHandle& op,
                                                     const std::vector<c10::OperatorName>& names) {
  std::string wanted = op.operator_name().name;
  wanted.pop_back();
  for (const auto& name : names) {
    if (name.name != wanted) {
      continue;
    }
    auto candidate = c10::Dispatcher::singleton().findSchema(name);
    if (candidate && take_same_arguments(candidate->schema(), op.schema())) {
      return candidate;
    }
  }
  return std::nullopt;
}

// The fast path must not bypass a kernel that another library has put over torch's.
bool has_only_stock_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(kKey) &&
         op.dumpState().find("Functionalize (inactive)") == std::string::npos;
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void register_kernels() {
  // torch warns about an override once per process. Leave that one warning for the user's own.
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard handler_guard(&ignore);
  const c10::WarningUtils::WarnAlways warn_always(true);

  // Never freed: the dispatch table is not safe to change while other threads run ops.
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>();
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto names = dispatcher.getAllOpNames();
  for (const auto& entry : in_place_ops()) {
    for (const char* overload : entry.overloads) {
      const c10::OperatorName name(std::string("aten::") + entry.name, overload);
      const auto op = dispatcher.findSchema(name);  // Older versions of torch lack a few.
      if (!op || !has_only_stock_kernel(*op)) {
        continue;
      }
      const auto out_of_place = find_out_of_place(*op, names);
      TORCH_CHECK(out_of_place, name, " has no out-of-place counterpart");
      auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(
          std::make_unique<InPlaceKernel>(*op, *out_of_place, entry.operands)));
      registrations->push_back(dispatcher.registerImpl(name, kKey, std::move(kernel), std::nullopt,
                                                       nullptr, "xla_optim shim"));
    }
  }
}

}  // namespace
}  // namespace xla_optim

// Returns null, or an error message. The dispatcher is untouched until the first call with `true`.
// shim.py makes these calls one at a time.
extern "C" C10_EXPORT const char* xla_optim_shim_set_enabled(bool enabled) {
  static bool registered = false;
  static std::string error;
  if (enabled && !registered) {
    try {
      xla_optim::register_kernels();
    } catch (const std::exception& exception) {
      error = exception.what();
      return error.c_str();
    }
    registered = true;
  }
  xla_optim::enabled = enabled;
  return nullptr;
}

extern "C" C10_EXPORT uint64_t xla_optim_shim_fast_path_calls() {
  return xla_optim::fast_path_calls;
}
