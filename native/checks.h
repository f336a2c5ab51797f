// Decides whether an in-place call is plainly valid, meaning that its meta kernel could not raise.
// A "no" only costs time: the call then goes to torch's own kernel. When in doubt, say no.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/ivalue.h>

#include <algorithm>

#include "ops.h"

namespace xla_optim {

inline bool is_common_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

// Subclasses, fake tensors, sparse tensors and functorch's wrappers all carry a further key.
inline bool has_only_keys(const at::Tensor& tensor, c10::DispatchKeySet allowed) {
  return (tensor.key_set() | allowed) == allowed;
}

inline bool is_plain_xla(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kInner({DispatchKey::XLA, DispatchKey::AutogradXLA,
                                        DispatchKey::AutocastXLA, DispatchKey::ADInplaceOrView});
  constexpr auto kWrapper = kInner | c10::DispatchKeySet(DispatchKey::Functionalize);
  if (!tensor.key_set().has(DispatchKey::Functionalize) || !has_only_keys(tensor, kWrapper)) {
    return false;
  }
  const at::Tensor& inner =
      at::functionalization::impl::unsafeGetFunctionalWrapper(tensor)->value();
  if (!inner.is_xla() || !has_only_keys(inner, kInner)) {
    return false;
  }
  const auto sizes = tensor.sym_sizes();
  return std::none_of(sizes.begin(), sizes.end(),
                      [](const c10::SymInt& size) { return size.is_heap_allocated(); });
}

// Python numbers reach most ops in this form.
inline bool is_plain_cpu_scalar(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kCpu({DispatchKey::CPU, DispatchKey::AutogradCPU,
                                      DispatchKey::AutocastCPU, DispatchKey::ADInplaceOrView});
  return tensor.defined() && has_only_keys(tensor, kCpu) && tensor.dim() == 0;
}

inline bool is_valid_target(const at::Tensor& target) {
  if (!is_plain_xla(target) || !is_common_float(target.scalar_type())) {
    return false;
  }
  // A zero stride marks an expanded tensor, whose elements share memory.
  const auto strides = target.sym_strides();
  return std::none_of(strides.begin(), strides.end(), [](const c10::SymInt& stride) {
    return stride.is_heap_allocated() || stride.as_int_unchecked() == 0;
  });
}

inline bool broadcasts_to(const at::Tensor& operand, const at::Tensor& target) {
  const auto from = operand.sym_sizes();
  const auto to = target.sym_sizes();
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](const c10::SymInt& a, const c10::SymInt& b) {
                      return a.as_int_unchecked() == 1 ||
                             a.as_int_unchecked() == b.as_int_unchecked();
                    });
}

inline bool is_valid_operand(const at::Tensor& operand, const at::Tensor& target, Operands rule) {
  if (!is_plain_xla(operand) && !is_plain_cpu_scalar(operand)) {
    return false;
  }
  const auto dtype = operand.scalar_type();
  const bool is_real = is_common_float(dtype) || dtype == at::kLong || dtype == at::kInt;
  return (dtype == target.scalar_type() || (rule == Operands::kAnyReal && is_real)) &&
         broadcasts_to(operand, target);
}

inline bool is_valid_operand(const c10::IValue& operand, const at::Tensor& target, Operands rule) {
  if (operand.isTensor()) {
    return is_valid_operand(operand.toTensor(), target, rule);
  }
  // Bool, complex and symbolic scalars have rules of their own in each op.
  return operand.isDouble() || operand.isInt();
}

inline bool is_valid_single_call(const at::Tensor& target, c10::ArrayRef<c10::IValue> operands,
                                 Operands rule) {
  if (!is_valid_target(target)) {
    return false;
  }
  bool any_given = operands.empty();  // clamp_ needs one of its two optional bounds.
  for (const auto& operand : operands) {
    if (operand.isNone()) {
      continue;
    }
    any_given = true;
    if (!is_valid_operand(operand, target, rule)) {
      return false;
    }
  }
  return any_given;
}

inline bool is_valid_foreach_call(c10::ArrayRef<c10::IValue> targets,
                                  c10::ArrayRef<c10::IValue> operands, Operands rule) {
  for (const auto& operand : operands) {
    const bool fits = operand.isList() ? operand.toListRef().size() == targets.size()
                                       : !operand.isTensor() || (operand.toTensor().defined() &&
                                                                 operand.toTensor().dim() == 0);
    if (!fits) {
      return false;
    }
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& target = targets[i].toTensor();
    if (!is_valid_target(target)) {
      return false;
    }
    for (const auto& operand : operands) {
      if (!is_valid_operand(operand.isList() ? operand.toListRef()[i] : operand, target, rule)) {
        return false;
      }
    }
  }
  return !targets.empty();
}

// `arguments` holds the target or list of targets, then the tensors and scalars to apply.
inline bool is_plainly_valid(c10::ArrayRef<c10::IValue> arguments, Operands rule) {
  const c10::IValue& self = arguments.front();
  return self.isTensor() ? is_valid_single_call(self.toTensor(), arguments.slice(1), rule)
                         : is_valid_foreach_call(self.toListRef(), arguments.slice(1), rule);
}

}  // namespace xla_optim
