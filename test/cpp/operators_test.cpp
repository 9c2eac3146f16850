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

TEST_P(Operators, AttentionAveragesEachWindow) {
  const auto xyz = at::tensor({0.0F, 5.0F, 0.5F}, floats()).view({3, 1}).expand({3, 3});
  const auto [order, offsets] = myop::window_partition(xyz, std::nullopt, {1, 1, 1});
  const auto zeros = at::zeros({3, 1, 1}, floats());
  const auto values = at::tensor({1.0F, 7.0F, 3.0F}, floats()).view({3, 1, 1}).requires_grad_();
  const auto out = myop::window_attention(zeros, zeros, values, offsets, order);
  EXPECT_TRUE(out.flatten().allclose(at::tensor({2.0F, 7.0F, 2.0F}, floats())));
  EXPECT_TRUE(gradient(out[0].sum(), values).flatten().allclose(at::tensor({0.5F, 0.0F, 0.5F}, floats())));

  const auto bins = myop::window_bins(xyz, {1, 1, 1}, {0.5, 0.5, 0.5});
  const auto table = at::arange(3, floats()).view({3, 1, 1, 1}).expand({3, 3, 1, 1});
  const auto placed = myop::window_attention(zeros, zeros, zeros, offsets, order, bins, {}, {}, table);
  EXPECT_TRUE(placed.flatten().allclose(at::tensor({1.5F, 3.0F, 4.5F}, floats())));
}

TEST_P(Operators, StepsOnPairsAverageAWindow) {
  const auto [offsets, first_pairs, queries, keys] = myop::precompute_all(at::tensor({3}, longs()));
  const auto ones = at::ones({3, 1, 1}, floats());
  const auto table = at::ones({1, 3, 1, 1}, floats());
  const auto entries = at::zeros({9, 3}, longs());
  EXPECT_EQ(myop::attention_step1(ones, ones, queries, keys).sum().item<float>(), 9);
  EXPECT_EQ(myop::dot_prod_with_idx(ones, ones, queries, keys, table, table, entries)[0].item<float>(), 6);
  const auto scores = myop::dot_prod_with_idx_all(ones, ones, queries, keys, table, table, entries);
  EXPECT_EQ(scores[0].item<float>(), 7);
  const auto weights = myop::segment_softmax(scores, offsets);
  const auto values = at::tensor({1.0F, 2.0F, 6.0F}, floats()).view({3, 1, 1});
  EXPECT_FLOAT_EQ(myop::attention_step2(weights, values, offsets, keys)[0].item<float>(), 3);
  EXPECT_FLOAT_EQ(myop::attention_step2_with_rel_pos_value(weights, values, offsets, keys, table, entries)[0]
                      .item<float>(),
                  6);
}

TEST_P(Operators, DepthWeighsEachTap) {
  const auto input = at::tensor({1.0F, 2.0F, 4.0F}, floats()).view({1, 1, 1, 3});
  const auto depth = at::tensor({1.0F, 1.0F, 2.0F}, floats()).view({1, 1, 1, 3});
  const auto weight = at::ones({1, 1, 1, 3}, floats()).requires_grad_();
  const auto out = myop::depthconv(input, depth, weight);
  EXPECT_NEAR(out.item<float>(), 4.471518, 1e-5);
  EXPECT_NEAR(gradient(out.sum(), weight).flatten()[2].item<float>(), 1.471518, 1e-5);
  EXPECT_NEAR(myop::depth_avg_pool(input, depth, {1, 3}).item<float>(), 4.471518 / 2.367879, 1e-5);
}

TEST_P(Operators, RendersARayThroughAHashGrid) {
  const auto origin = at::tensor({-1.0F, 0.5F, 0.5F}, floats()).view({1, 3});
  const auto direction = at::tensor({1.0F, 0.0F, 0.0F}, floats()).view({1, 3});
  const auto box = at::tensor({0.0F, 0.0F, 0.0F, 1.0F, 1.0F, 1.0F}, floats());
  EXPECT_EQ(std::get<1>(myop::ray_aabb(origin, direction, box)).item<float>(), 2);

  const auto full = at::ones({1, 1, 1}, floats().dtype(at::kBool));
  const auto [starts, ends, ray_ids, offsets] = myop::march_rays(origin, direction, full, box, 0.5);
  const auto table = at::ones({8, 1}, floats()).requires_grad_();
  const auto field = myop::hash_encode(table, origin + starts.unsqueeze(1) * direction, 1, 3, 2, 2.0);
  const auto [color, opacity, depth, weights] =
      myop::volume_render(field.flatten(), field, starts, ends, offsets);
  EXPECT_NEAR(opacity.item<float>(), 0.632121, 1e-5);
  EXPECT_NEAR(myop::distortion_loss(weights, starts, ends, offsets).item<float>(), 0.129197, 1e-5);
  EXPECT_NEAR(gradient(opacity.sum(), table).sum().item<float>(), 0.367879, 1e-5);
}

TEST_P(Operators, SamplesSearchesAndGathersPoints) {
  const auto xs = at::tensor({1.0F, -1.0F, 0.0F, 0.75F}, floats()).view({1, 4, 1}).requires_grad_();
  const auto points = xs * at::tensor({1.0F, 0.0F, 0.0F}, floats());
  const auto picks = myop::farthest_point_sample(points, 2);
  const auto centres = myop::group_points(points, picks.unsqueeze(2)).squeeze(2);
  EXPECT_EQ(myop::ball_query(points, centres, 0.5, 2)[0][1][1].item<int64_t>(), -1);
  const auto [dist2, index] = myop::knn(points, centres, 2);
  EXPECT_EQ(myop::interpolate_points(xs, index, dist2)[0][0].item<float>(), 0.75 * 0.0625);
  EXPECT_EQ(gradient(dist2.sum(), xs)[0][2].item<float>(), 2);
}

TEST_P(Operators, SearchesRaggedCloudsAndPoolsThemInBoxes) {
  const auto xs = at::tensor({0.0F, 3.0F, 1.0F}, floats()).view({3, 1}).requires_grad_();
  const auto points = xs * at::tensor({1.0F, 0.0F, 0.0F}, floats());
  const auto offsets = at::tensor({0, 2, 3}, floats().dtype(at::kLong));
  EXPECT_EQ(std::get<1>(myop::knn(points, points, 2, {}, offsets, offsets))[2][1].item<int64_t>(), -1);
  EXPECT_EQ(myop::chamfer_distance(points, 2 * points, offsets, offsets)[1].item<float>(), 2);
  const auto table = at::ones({1, 1, 1, 1}, offsets.options());
  const auto cells = at::zeros({3, 4}, offsets.options());
  EXPECT_EQ(myop::voxel_query(points, table, points, cells, {0, 0, 0}, 2, 1).sum().item<int64_t>(), 1);

  const auto boxes = at::tensor({0, 0, 0, 4, 2, 2, 0}).to(floats()).view({1, 7});
  EXPECT_EQ(myop::first_box(points.unsqueeze(0), boxes.unsqueeze(0))[0][1].item<int64_t>(), -1);
  EXPECT_EQ(gradient(myop::roiaware_pool3d(points, xs, boxes, {1, 1, 1}).sum(), xs)[2].item<float>(), 1);
}

TEST_P(Operators, PoolsAndSuppressesBoxes) {
  const auto boxes = at::tensor({0, 0, 0, 2, 2, 2, 0, 1, 0, 1, 2, 2, 2, 0}).to(floats()).view({2, 7});
  const auto scores = at::tensor({0.1F, 0.9F}, floats());
  EXPECT_NEAR(myop::box_iou_bev(boxes, boxes)[0][1].item<float>(), 1.0 / 3, 1e-6);
  EXPECT_NEAR(myop::box_iou3d(boxes, boxes)[0][1].item<float>(), 1.0 / 7, 1e-6);
  EXPECT_EQ(myop::nms_bev(boxes, scores, 0.25).item<int64_t>(), 1);
  EXPECT_EQ(myop::nms3d(boxes, scores, 0.25).numel(), 2);
  EXPECT_EQ(myop::nms(boxes.narrow(1, 1, 4), scores, 0.25).item<int64_t>(), 1);

  const auto point = at::full({1, 1, 3}, -0.5, floats());
  EXPECT_EQ(myop::points_in_boxes(point, boxes.unsqueeze(0)).sum().item<int64_t>(), 1);
  EXPECT_EQ(std::get<0>(myop::roipool3d(point, point, boxes.unsqueeze(0), 4)).sum().item<float>(), -12);
}

TEST_P(Operators, FindsAnEdge) {
  EXPECT_EQ(myop::sobel(at::tensor({0.0F, 1.0F}, floats()).view({1, 2})).min().item<float>(), 4);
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
