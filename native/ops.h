// The in-place ops that the shim overrides.
#pragma once

#include <vector>

namespace xla_optim {

// Which tensor operands an op is sure to accept for a floating-point target.
enum class Operands { kAnyReal, kSameDtype };

struct InPlaceOp {
  const char* name;
  std::vector<const char*> overloads;
  Operands operands = Operands::kAnyReal;
};

// An op belongs here only if checks.h covers every way in which its meta kernel can raise. That
// rules out, for one, _foreach_addcdiv_.Tensor, whose tensor is a list of scalars.
inline std::vector<InPlaceOp> in_place_ops() {
  return {
      {"abs_", {""}},
      {"add_", {"Tensor", "Scalar"}},
      {"addcdiv_", {""}, Operands::kSameDtype},
      {"addcmul_", {""}},
      {"clamp_", {"", "Tensor"}},
      {"clamp_max_", {"", "Tensor"}},
      {"clamp_min_", {"", "Tensor"}},
      {"copy_", {""}},
      {"div_", {"Tensor", "Scalar"}},
      {"exp_", {""}},
      {"fill_", {"Scalar"}},
      {"lerp_", {"Tensor", "Scalar"}, Operands::kSameDtype},
      {"log_", {""}},
      {"mul_", {"Tensor", "Scalar"}},
      {"neg_", {""}},
      {"pow_", {"Tensor", "Scalar"}},
      {"reciprocal_", {""}},
      {"rsqrt_", {""}},
      {"sign_", {""}},
      {"sqrt_", {""}},
      {"sub_", {"Tensor", "Scalar"}},
      {"zero_", {""}},
      {"_foreach_abs_", {""}},
      {"_foreach_add_", {"List", "Scalar", "ScalarList", "Tensor"}},
      {"_foreach_addcdiv_", {"Scalar", "ScalarList"}, Operands::kSameDtype},
      {"_foreach_addcmul_", {"Scalar", "ScalarList"}},
      {"_foreach_clamp_max_", {"List", "Scalar", "ScalarList"}},
      {"_foreach_clamp_min_", {"List", "Scalar", "ScalarList"}},
      {"_foreach_copy_", {""}},
      {"_foreach_div_", {"List", "Scalar", "ScalarList", "Tensor"}},
      {"_foreach_lerp_", {"List", "Scalar", "ScalarList"}, Operands::kSameDtype},
      {"_foreach_maximum_", {"List", "Scalar", "ScalarList"}},
      {"_foreach_minimum_", {"List", "Scalar", "ScalarList"}},
      {"_foreach_mul_", {"List", "Scalar", "ScalarList", "Tensor"}},
      {"_foreach_neg_", {""}},
      {"_foreach_pow_", {"List", "Scalar", "ScalarList"}},
      {"_foreach_reciprocal_", {""}},
      {"_foreach_rsqrt_", {""}},
      {"_foreach_sign_", {""}},
      {"_foreach_sqrt_", {""}},
      {"_foreach_sub_", {"List", "Scalar", "ScalarList"}},
      {"_foreach_zero_", {""}},
  };
}

}  // namespace xla_optim
