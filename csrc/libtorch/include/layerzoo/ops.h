// layerzoo's ops for C++ programs. They match their Python namesakes, run the same kernels, and
// are differentiable to any order.
//
// A wrong argument throws c10::ValueError or c10::TypeError. A neighbour out of range throws
// std::out_of_range on the CPU, and is a device-side assertion on a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <tuple>

namespace layerzoo {

// nx[b, :, i*K + j] = x[b, :, neighbors[b, i, j] - 1], and likewise for y and z.
//
// x, y and z are (B, C, N), each with its own C. neighbors is (B, M, K) and 1-based; a slot of 0 or
// less is empty and is filled with zeros. Each result is (B, C, M*K).
std::tuple<at::Tensor, at::Tensor, at::Tensor> neighbor_fill(const at::Tensor& x,
                                                             const at::Tensor& y,
                                                             const at::Tensor& z,
                                                             const at::Tensor& neighbors);

// scale * (input - target)², reduced by "mean", "sum" or "none". No target stands for zeros.
at::Tensor quadratic_loss(const at::Tensor& input, const std::optional<at::Tensor>& target = {},
                          double scale = 2.0, const std::string& reduction = "mean");

// The gradient of that loss in `input`, straight from the kernel and outside autograd: pass it to
// input.backward(gradient). For "none" it is the gradient of the sum.
at::Tensor quadratic_loss_gradient(const at::Tensor& input,
                                   const std::optional<at::Tensor>& target = {}, double scale = 2.0,
                                   const std::string& reduction = "mean");

}  // namespace layerzoo
