// Tensors as text, one to a line: "float" or "long", the number of dimensions, the sizes, and the values.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

inline std::vector<at::Tensor> read_tensors(std::istream& in, at::Device device) {
  std::vector<at::Tensor> tensors;
  std::string type;
  for (size_t dims = 0; in >> type >> dims;) {
    std::vector<int64_t> sizes(dims);
    for (int64_t& size : sizes) in >> size;
    const at::Tensor values = at::empty(sizes, at::kDouble);
    for (double& value : std::span(values.data_ptr<double>(), values.numel())) {
      // Unlike a stream, stod reads "nan".
      std::string word;
      if (!(in >> word)) throw std::runtime_error("the input ends within a tensor");
      value = std::stod(word);
    }
    tensors.push_back(values.to(device, type == "long" ? at::kLong : at::kFloat));
  }
  return tensors;
}

inline void write_tensor(std::ostream& out, const at::Tensor& tensor) {
  out.precision(17);
  out << (tensor.is_floating_point() ? "float " : "long ") << tensor.dim();
  for (const int64_t size : tensor.sizes()) out << ' ' << size;
  const at::Tensor values = tensor.to(at::kCPU, at::kDouble).contiguous();
  for (const double value : std::span(values.data_ptr<double>(), values.numel())) out << ' ' << value;
  out << '\n';
}
