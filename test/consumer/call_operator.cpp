// Calls myop::trilinear and takes its gradient.
//
//   call_operator DEVICE
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <myop/myop.h>

#include <exception>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: call_operator DEVICE\n";
    return 2;
  }
  const at::Device device(argv[1]);
  const auto options = at::device(device).dtype(at::kFloat);
  const at::Tensor feats = at::arange(8, options).view({1, 8, 1});
  const at::Tensor points = at::zeros({1, 3}, options).requires_grad_();

  const at::Tensor out = myop::trilinear(feats, points);
  out.sum().backward();
  std::cout << "value " << out.item<float>() << "\ngradient";
  for (int axis = 0; axis < 3; ++axis) std::cout << ' ' << points.grad()[0][axis].item<float>();
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
