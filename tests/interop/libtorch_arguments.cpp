// Prints what the C++ front end makes of unusual and wrong arguments, a line for each.
#include <ATen/ops/ones.h>
#include <layerzoo/ops.h>

#include <iostream>

template <typename Call>
void report(const Call& call) {
  try {
    const at::Tensor result = call();
    std::cout << result.scalar_type() << " " << result.sum().item<double>() << "\n";
  } catch (const c10::Error& error) {
    std::cout << error.msg() << "\n";
  } catch (const std::out_of_range& error) {
    std::cout << error.what() << "\n";
  }
}

int main() {
  using namespace layerzoo;
  const at::Tensor x = at::ones({1, 2, 3}), table = at::ones({1, 2, 2}, at::kInt);
  const auto fill = [&](const at::Tensor& y, const at::Tensor& neighbors) {
    report([&] { return std::get<0>(neighbor_fill(x, y, x, neighbors)); });
  };
  fill(x.to(at::kDouble), table);
  fill(x.mT(), table);
  fill(x, x);
  fill(x, table.mul(4));
  report([&] { return quadratic_loss(x.to(at::kHalf)); });
  report([&] { return quadratic_loss_gradient(x, x.to(at::kDouble).neg(), 1.0, "none"); });
  report([&] { return quadratic_loss(table); });
  report([&] { return quadratic_loss(x, x.mT()); });
  report([&] { return quadratic_loss(x, x, 1.0, "max"); });
}
