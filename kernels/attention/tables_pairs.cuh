// The warps that weigh pairs, with an owner in each lane. Between weighings the first three fill the
// histograms of an axis each, and the fourth sums the others' rows.
#pragma once

#include "kernels/attention/tables_block.cuh"

namespace myop::kernels::attention::tables {

// The softmax subtracts a reference in place of the running maximum, and moves it only when the two are this
// many powers of two apart, because every move rescales a histogram.
constexpr float kMaxDrift = 24;

template <class Block>
class PairWarp {
  using T = typename Block::Element;
  using Memory = typename Block::Memory;
  using Others = typename Memory::Others;
  using Feature = typename Block::Feature;
  using Float = typename Block::Float;
  static constexpr int kPairs = kOthers / kPairWarps;  // that a lane weighs in a step
  using Entries = std::array<int32_t, kAxes>;
  using Values = std::array<float, kPairs>;

 public:
  explicit __device__ __forceinline__ PairWarp(const Block& block) : block_(block) {}

  __device__ __forceinline__ void run() {
    if (block_.warp < kAxes) {
      multiply_owners();
    } else {
      describe_owners();
      load_owners();
      synchronize_block();
    }
    const Memory& shared = Block::shared();
    locator_ = {load_place(shared.own_places + block_.lane), block_.args.geometry.length};
    window_ = shared.own_windows[block_.lane];
    if constexpr (Block::kPass == Pass::kQuery) softmax_ = shared.own_softmaxes[block_.lane];
    find_addresses();

    int buffer = 0;
    for (int start = block_.others.begin; start < block_.others.end; start += kOthers, buffer ^= 1) {
      synchronize_block();
      weigh(Block::shared().others[buffer], start);
      if (block_.warp < kAxes) {
        fill_histograms(block_.others.end - start);
      } else {
        add_weighted_rows(Block::shared().others[buffer]);
      }
    }
    if constexpr (Block::kForward) {
      Block::shared().exchange[block_.warp][block_.lane] = total_;
      if (block_.warp == 0) Block::shared().exchange[kPairWarps][block_.lane] = reference_;
    }
  }

 private:
  // Lanes without an owner repeat one. They are masked, and their results are not stored.
  __device__ __forceinline__ int nearest_owner(int lane) const {
    return min(max(lane, block_.owners.begin), block_.owners.end - 1);
  }

  __device__ __forceinline__ void describe_owners() const {
    Memory& shared = Block::shared();
    const int lane = block_.lane;
    const int owner = nearest_owner(lane);
    const Slot slot = block_.args.slots[block_.first + owner];
    *reinterpret_cast<uint4*>(shared.own_places + lane) =
        *reinterpret_cast<const uint4*>(block_.args.places + block_.first + owner);
    shared.own_windows[lane] = owner == lane ? Range{lane - slot.before, lane + slot.after} : Range{};
    if constexpr (Block::kPass == Pass::kQuery) shared.own_softmaxes[lane] = block_.softmax_at(owner);
  }

  __device__ __forceinline__ void load_owners() const {
    const int owner = block_.warp * 8 + block_.spread_row();
    const uint32_t point = point_at(block_.args, block_.first + nearest_owner(owner));
    std::array<std::array<Quad<T>, Block::kHeadTiles>, Memory::kInputs> quads;
    MYOP_UNROLL
    for (int input = 0; input < Memory::kInputs; ++input) {
      quads[input] =
          RowReader<T, Block::kHeadTiles>(block_.args, block_.args.own[input], block_.head).row(point);
    }
    MYOP_UNROLL
    for (int d = 0; d < Block::kHeadTiles; ++d) {
      const int channel = d * kFragmentSize + fragment_column();
      MYOP_UNROLL
      for (int result = 0; result < Memory::kResults; ++result)
        store_floats(&Block::shared().sums[result][owner][channel], {});
      MYOP_UNROLL
      for (int input = 0; input < Memory::kInputs; ++input)
        store_floats(&Block::shared().own[input][owner][channel], widen(quads[input][d]));
    }
  }

  // A warp takes every third block of rows, which lie 16 entries apart on the same axes. It starts with a
  // barrier, before which the first blocks are already on their way.
  __device__ __forceinline__ void multiply_owners() const {
    constexpr int kHeld = Block::kHeldBlocks;
    const int blocks = (block_.layout.row_blocks - block_.warp + kAxes - 1) / kAxes;
    const SharedAddress own = block_.right_address(Block::shared().own[0][0]);
    std::array<std::array<std::array<float4, Block::kMmaSteps>, kHeld>, Block::kOwnTables> rows;
    const auto load_rows = [&](int first) {
      MYOP_UNROLL
      for (int input = 0; input < Block::kOwnTables; ++input) {
        const float4* table = block_.packed(Block::own_table(input), kOnLeft) +
                              (block_.warp + first * kAxes) * Block::kMmaSteps * kWarpSize;
        MYOP_UNROLL
        for (int i = 0; i < kHeld * Block::kMmaSteps; ++i) {
          rows[input][i / Block::kMmaSteps][i % Block::kMmaSteps] = load_early(
              table + (i / Block::kMmaSteps * kAxes * Block::kMmaSteps + i % Block::kMmaSteps) * kWarpSize);
        }
      }
    };
    load_rows(0);
    load_owners();
    synchronize_block();

#pragma unroll 1
    for (int first = 0; first < blocks; first += kHeld) {
      if (first > 0) load_rows(first);
      MYOP_UNROLL
      for (int input = 0; input < Block::kOwnTables; ++input) {
        const SharedAddress products = Block::address(block_.layout.own_products[input]) +
                                       first * kFragmentSize * kOwners + 2 * block_.t;
        const SharedAddress top =
            (products + block_.row_offset(block_.warp * kFragmentSize + block_.g)).opaque();
        const SharedAddress bottom =
            (products + block_.row_offset(block_.warp * kFragmentSize + block_.g + 8)).opaque();
#pragma unroll 1
        for (int owner = 0; owner < kOwners; owner += kFragmentSize) {
          std::array<typename Block::Operands, Block::kMmaSteps> columns;
          MYOP_UNROLL
          for (int k = 0; k < Block::kMmaSteps; ++k)
            columns[k] = Block::load_right(own + (input * kOwners + owner) * Memory::kRowStride + 8 * k);
          MYOP_UNROLL
          for (int i = 0; i < kHeld; ++i) {
            split_anew(rows[input][i]);
            std::array<MmaAccumulator, 2> sums;
            MYOP_UNROLL
            for (int j = 0; j < 2 * Block::kMmaSteps; ++j)
              multiply_add(sums[j % 2], on_left<Float>(rows[input][i][j / 2]), columns[j / 2][j % 2]);
            if (first + i >= blocks) continue;
            MYOP_UNROLL
            for (int n = 0; n < 2; ++n) {
              (top + owner + (i * kFragmentSize * kOwners + 8 * n)).store(sums[n].top);
              (bottom + owner + (i * kFragmentSize * kOwners + 8 * n)).store(sums[n].bottom);
            }
          }
        }
      }
    }
  }

  __device__ __forceinline__ void find_addresses() {
    const Layout& layout = block_.layout;
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis)
      own_products_[axis] = Block::address(axis * layout.axis_stride + block_.lane).opaque();
    MYOP_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      other_products_[i] =
          Block::address(layout.other_products[0] + (block_.warp * kPairs + i) * layout.other_strides[0])
              .opaque();
    }
    const int histogram = layout.histograms[0] >= 0 ? layout.histograms[0] : layout.histograms[1];
    histogram_ = Block::address(histogram + block_.warp * layout.axis_stride + block_.lane).opaque();
  }

  // The product of two rows plus the query's look-ups, and the key's look-ups, for the warp's pair i.
  __device__ __forceinline__ float2 look_up(int input, int i, const Entries& entries) const {
    const Layout& layout = block_.layout;
    // The second input's products lie at a fixed distance from the first's.
    const int own_distance = input * layout.own_products[1];
    const int other_distance = input * (layout.other_products[1] - layout.other_products[0]);
    const SharedAddress other =
        input == 0 || Block::kKey
            ? other_products_[i] + other_distance
            : Block::address(layout.other_products[1] + (block_.warp * kPairs + i) * (kOwners + 8));
    float query_side = (other + block_.lane).load();
    float key_side = -0.F;
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if (input < Block::kOwnTables) {
        (Block::kKey ? key_side : query_side) +=
            (own_products_[axis] + entries[axis] * kOwners + own_distance).load();
      }
      if (input < Block::kOtherTables) {
        (Block::kKey ? query_side : key_side) += (other + kAxes * entries[axis] + (kOwners + axis)).load();
      }
    }
    return {query_side, key_side};
  }

  __device__ __forceinline__ std::array<Entries, kPairs> locate(const Others& others) const {
    static_assert(kPairs == 4);
    std::array<Entries, kPairs> entries;
    dispatch_third_axis(block_.args.geometry.third_axis, [&]<ThirdAxis kThird>() {
      std::array<std::array<uint32_t, 4>, kPairs> words{};
      MYOP_UNROLL
      for (int word = 0; word < (kThird == ThirdAxis::kWideRadial ? 4 : 3); ++word) {
        const uint4 four = reinterpret_cast<const uint4*>(others.places[word])[block_.warp];
        words[0][word] = four.x, words[1][word] = four.y, words[2][word] = four.z, words[3][word] = four.w;
      }
      MYOP_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        Place place;
        memcpy(&place, &words[i], sizeof(place));
        entries[i] = locator_.template entries<kThird>(place, block_.args.geometry);
      }
    });
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const auto two = [&](int i) { return __byte_perm(entries[i][axis], entries[i + 1][axis], 0x40); };
      Block::shared().entries[axis][block_.warp][block_.lane] = __byte_perm(two(0), two(2), 0x5410);
    }
    return entries;
  }

  // Ends with a barrier.
  __device__ __forceinline__ void weigh(const Others& others, int start) {
    const int first = block_.warp * kPairs;
    Values scores{};
    Values grads{};
    if (start + first < block_.others.end) {
      const auto entries = locate(others);
      MYOP_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const float2 terms = look_up(0, i, entries[i]);
        scores[i] = fmaf(terms.x, block_.args.scale_in_base_2, terms.y * kLog2E);
        if constexpr (!Block::kForward) grads[i] = look_up(1, i, entries[i]).x;
      }
    }
    if constexpr (Block::kForward) {
      continue_softmax(scores, start + first);
    } else {
      std::array<Softmax<float>, kPairs> softmaxes;
      MYOP_UNROLL
      for (int i = 0; i < kPairs; ++i) softmaxes[i] = Block::kKey ? others.softmaxes[first + i] : softmax_;
      MYOP_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const bool paired = window_.holds(start + first + i);
        const float weight = ptx::ex2(scores[i] - softmaxes[i].lse * kLog2E);
        Block::shared().weights[0][first + i][block_.lane] =
            paired ? weight * (grads[i] - softmaxes[i].delta) : 0;
        Block::shared().weights[1][first + i][block_.lane] = paired ? weight : 0;
      }
      synchronize_block();
    }
  }

  __device__ __forceinline__ void continue_softmax(Values& scores, int position) {
    const auto store_weights = [&] {
      float total = -0.F;
      MYOP_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const float weight = ptx::ex2(scores[i] - reference_);
        Block::shared().weights[0][block_.warp * kPairs + i][block_.lane] = weight;
        total += weight;
      }
      return total;
    };
    MYOP_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      if (!window_.holds(position + i)) scores[i] = -INFINITY;
      max_score_ = fmaxf(max_score_, scores[i]);
    }
    float total = store_weights();
    if (synchronize_block_or(max_score_ > -INFINITY && fabsf(max_score_ - reference_) > kMaxDrift)) {
      move_reference();
      total = store_weights();
      synchronize_block();
    }
    total_ += total;
  }

  __device__ __forceinline__ void move_reference() {
    Memory& shared = Block::shared();
    const int warp = Block::fresh_thread() / kWarpSize;
    const int lane = Block::fresh_thread() % kWarpSize;
    shared.exchange[warp][lane] = max_score_;
    synchronize_block();
    for (int i = 0; i < kPairWarps; ++i) max_score_ = fmaxf(max_score_, shared.exchange[i][lane]);
    const float moved = max_score_ > -INFINITY ? max_score_ : reference_;
    // It falls by more than the drift only while the sums are still zero.
    const float factor = ptx::ex2(fminf(reference_ - moved, 2 * kMaxDrift));
    reference_ = moved;
    total_ *= factor;
    if (warp == kAxes) {
#pragma unroll 1
      for (int c = 0; c < Block::kHeadTiles * kFragmentSize; ++c) shared.sums[0][lane][c] *= factor;
    } else if (block_.layout.histograms[0] >= 0) {
#pragma unroll 1
      for (int entry = 0; entry < block_.args.geometry.length; ++entry) {
        const SharedAddress cell = histogram_ + entry * kOwners;
        cell.store(cell.load() * factor);
      }
    }
  }

  __device__ __forceinline__ void fill_histograms(int others_left) const {
    const auto& histograms = block_.layout.histograms;
    if (Block::kOwnTables == 2 && histograms[0] >= 0 && histograms[1] >= 0) {
      fill_histograms<Block::kOwnTables>(0, others_left);
    } else if (histograms[0] >= 0 || (Block::kOwnTables == 2 && histograms[1] >= 0)) {
      fill_histograms<1>(Block::kOwnTables == 2 && histograms[0] < 0 ? 1 : 0, others_left);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void fill_histograms(int first_weights, int others_left) const {
    const Memory& shared = Block::shared();
    std::array<uint32_t, kPairWarps> bytes;
    std::array<std::array<float, kOthers>, kCount> sums;
    MYOP_UNROLL
    for (int i = 0; i < kOthers; ++i) {
      if (i % kPairs == 0) bytes[i / kPairs] = shared.entries[block_.warp][i / kPairs][block_.lane];
      MYOP_UNROLL
      for (int h = 0; h < kCount; ++h) sums[h][i] = shared.weights[first_weights + h][i][block_.lane];
    }
    // Two at a time, since each round must wait for the stores of the one before.
    MYOP_UNROLL
    for (int i = 0; i < kOthers; i += 2) {
      if (i > 0 && i % kPairs == 0 && i >= others_left) break;
      const auto cell = [&](int pair, int h) {
        const int entry = static_cast<int>(__byte_perm(bytes[pair / kPairs], 0, 0x4440 + pair % kPairs));
        return histogram_ + entry * kOwners + h * kAxes * block_.layout.axis_stride;
      };
      MYOP_UNROLL
      for (int h = 0; h < kCount; ++h) {
        sums[h][i] += cell(i, h).load();
        const float second = cell(i + 1, h).load();
        sums[h][i + 1] += cell(i, 0) == cell(i + 1, 0) ? sums[h][i] : second;
      }
      MYOP_UNROLL
      for (int h = 0; h < kCount; ++h) {
        cell(i, h).store(sums[h][i]);
        cell(i + 1, h).store(sums[h][i + 1]);
      }
    }
  }

  // A matmul down the columns of both operands, in which a lane takes others 2 t and 2 t + 1 of eight.
  __device__ __forceinline__ void add_weighted_rows(const Others& others) const {
    Memory& shared = Block::shared();
    const int g = Block::fresh_thread() % kWarpSize / 4;
    const int t = Block::fresh_thread() % 4;
    MYOP_UNROLL
    for (int result = 0; result < Memory::kResults; ++result) {
      if (!Block::kForward && block_.args.results[result] == nullptr) continue;
#pragma unroll 1
      for (int channel = 0; channel < Block::kHeadTiles * kFragmentSize; channel += kFragmentSize) {
        std::array<MmaAccumulator, 4> terms;
        MYOP_UNROLL
        for (int k = 0; k < kOthers; k += 8) {
          const auto* weights = shared.weights[result] + k + 2 * t;
          const auto* rows = others.rows[Block::kForward ? 1 : result] + k + 2 * t;
          MYOP_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int owner = i / 2 * kFragmentSize + g;
            const int column = channel + i % 2 * 8 + g;
            const std::array left{Float(weights[0][owner], weights[1][owner]),
                                  Float(weights[0][owner + 8], weights[1][owner + 8])};
            multiply_add(terms[i], left, Feature(rows[0][column], rows[1][column]));
          }
        }
        const auto sums = [&](int i, int row) -> float2& {
          return *reinterpret_cast<float2*>(
              &shared.sums[result][i / 2 * kFragmentSize + row + g][channel + i % 2 * 8 + 2 * t]);
        };
        MYOP_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums(i, 0) = {sums(i, 0).x + terms[i].top.x, sums(i, 0).y + terms[i].top.y};
          sums(i, 8) = {sums(i, 8).x + terms[i].bottom.x, sums(i, 8).y + terms[i].bottom.y};
        }
      }
    }
  }

  const Block& block_;

  std::array<SharedAddress, kAxes> own_products_;
  std::array<SharedAddress, kPairs> other_products_;
  SharedAddress histogram_;

  // Of the lane's owner. A warp's maximum and total cover the pairs that it has weighed.
  Locator<Block::kPass> locator_;
  Range window_;
  Softmax<float> softmax_{};
  float reference_ = 0;
  float max_score_ = -INFINITY;
  float total_ = 0;
};

}  // namespace myop::kernels::attention::tables
