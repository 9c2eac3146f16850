// Runs a model that AOTInductor has compiled for DEVICE. It names none of myop's symbols.
//
//   run_package MODEL.pt2 DEVICE < inputs > outputs
#include <ATen/Context.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "text_tensors.h"

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: run_package MODEL.pt2 DEVICE < inputs > outputs\n";
    return 2;
  }
  at::globalContext().setAllowTF32CuDNN(false);  // for results that compare with the CPU's
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  for (const at::Tensor& output : model.run(read_tensors(std::cin, at::Device(argv[2])))) {
    write_tensor(std::cout, output);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
