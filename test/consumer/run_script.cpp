// Runs a TorchScript model that returns a tuple of tensors. It names none of myop's symbols.
//
//   run_script MODEL.pt DEVICE < inputs > outputs
#include <ATen/Context.h>
#include <torch/csrc/jit/serialization/import.h>

#include "text_tensors.h"

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: run_script MODEL.pt DEVICE < inputs > outputs\n";
    return 2;
  }
  const at::Device device(argv[2]);
  at::globalContext().setAllowTF32CuDNN(false);  // for results that compare with the CPU's
  torch::jit::Module model = torch::jit::load(argv[1], device);
  const std::vector<at::Tensor> inputs = read_tensors(std::cin, device);
  const auto outputs = model.forward({inputs.begin(), inputs.end()}).toTuple();
  for (const c10::IValue& output : outputs->elements()) write_tensor(std::cout, output.toTensor());
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
