// The public C++ functions, on each device.
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>
#include <myop/myop.h>
#include <torch/csrc/autograd/autograd.h>

#include <string>

namespace {

class Operators : public testing::TestWithParam<at::DeviceType> {
 protected:
  void SetUp() override {
    if (GetParam() == at::kCUDA && !(MYOP_BUILT_WITH_CUDA && at::hasCUDA())) {
      GTEST_SKIP() << "needs a GPU and a CUDA build";
    }
  }

  static at::TensorOptions floats() { return at::device(GetParam()).dtype(at::kFloat); }
  static at::TensorOptions longs() { return floats().dtype(at::kLong); }
};

at::Tensor gradient(const at::Tensor& scalar, const at::Tensor& input) {
  return torch::autograd::grad({scalar}, {input}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0];
}

TEST_P(Operators, ReluPassesPositiveValuesAndTheirGradients) {
  const auto input = at::tensor({-1.0F, 0.0F, 2.0F}, floats()).requires_grad_();
  const auto out = myop::myrelu(input);
  EXPECT_TRUE(out.equal(at::tensor({0.0F, 0.0F, 2.0F}, floats())));
  EXPECT_TRUE(gradient(out.sum(), input).equal(at::tensor({0.0F, 0.0F, 1.0F}, floats())));
}

TEST_P(Operators, MulKeepsIntegers) {
  const auto out = myop::mymul(at::tensor({1, 2, 3}, longs()), at::tensor({4, 5, 6}, longs()));
  EXPECT_EQ(out.scalar_type(), at::kLong);
  EXPECT_TRUE(out.equal(at::tensor({4, 10, 18}, longs())));
}

TEST_P(Operators, TrilinearHasTwoOrdersOfDerivatives) {
  const auto feats = (at::arange(8, floats()) == 7).to(at::kFloat).view({1, 8, 1});
  const auto points = at::zeros({1, 3}, floats()).requires_grad_();
  for (const auto& interpolate : {myop::trilinear, myop::trilinear_interpolation}) {
    const auto out = interpolate(feats, points);
    const auto first = gradient(out.sum(), points)[0];
    EXPECT_EQ(out.item<float>(), 0.125F);
    EXPECT_TRUE(first.equal(at::tensor({0.125F, 0.125F, 0.125F}, floats())));
    EXPECT_TRUE(gradient(first[0], points)[0].equal(at::tensor({0.0F, 0.125F, 0.125F}, floats())));
  }
}

TEST_P(Operators, GridDefaultsToZerosAndAlignedCorners) {
  const auto grid = at::ones({4, 4, 4, 1}, floats());
  const auto points = at::tensor({1.0F, 0.0F, 0.0F, 5.0F, 0.0F, 0.0F}, floats()).view({2, 3});
  EXPECT_TRUE(myop::trilinear_grid(grid, points).flatten().equal(at::tensor({1.0F, 0.0F}, floats())));
  EXPECT_TRUE(myop::trilinear_grid(grid, points, "border").flatten().equal(at::ones({2}, floats())));
  EXPECT_EQ(myop::trilinear_grid(grid, points, "zeros", false)[0].item<float>(), 0.5F);
}

TEST_P(Operators, BadArgumentsThrow) {
  try {
    myop::trilinear(at::zeros({4, 7, 2}, floats()), at::zeros({4, 3}, floats()));
    FAIL() << "nothing was thrown";
  } catch (const c10::Error& error) {
    EXPECT_EQ(error.msg(), "myop::trilinear: feats must be [N, 8, F], got [4, 7, 2]");
  }
  EXPECT_THROW(myop::trilinear(at::Tensor(), at::zeros({4, 3}, floats())), c10::Error);
  EXPECT_THROW(myop::trilinear(at::zeros({4, 8, 2}, floats()), at::Tensor()), c10::Error);
}

INSTANTIATE_TEST_SUITE_P(Devices, Operators, testing::Values(at::kCPU, at::kCUDA), [](const auto& test) {
  return c10::DeviceTypeName(test.param, /*lower_case=*/true);
});

}  // namespace
