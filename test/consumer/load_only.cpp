// Runs a TorchScript model that uses myop's operators, without naming any of myop's symbols.
//
//   load_only MODEL.pt DEVICE
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/jit/serialization/import.h>

#include <exception>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: load_only MODEL.pt DEVICE\n";
    return 2;
  }
  const auto options = at::device(at::Device(argv[2])).dtype(at::kFloat);
  torch::jit::Module model = torch::jit::load(argv[1], options.device());
  const auto out = model.forward({at::arange(8, options).view({1, 8, 1}), at::zeros({1, 3}, options)});
  std::cout << "model " << out.toTensor().item<float>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
