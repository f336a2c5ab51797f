// Reads the kernel that the dispatcher holds for an op, so that an override can still call it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace xla_optim {
struct DispatchTableAccess;
}

// torch has no public way to do this before 2.9. Every TypedOperatorHandle is a friend of
// OperatorHandle, so a specialization for a type of ours may read the table, on every version.
template <>
class c10::TypedOperatorHandle<xla_optim::DispatchTableAccess> {
 public:
  static KernelFunction kernel(const OperatorHandle& op, DispatchKey key) {
    return op.operatorDef_->op.lookup(DispatchKeySet(key));
  }
};

namespace xla_optim {

inline c10::KernelFunction current_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  return c10::TypedOperatorHandle<DispatchTableAccess>::kernel(op, key);
}

}  // namespace xla_optim
