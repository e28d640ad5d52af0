// Packs a block of 128 keys to INT8, or a slice of its groups, reading each from memory once.
//
// Sixteen keys share a scale, and the norm spans all heads, so a key can be rounded only once its
// whole group is known. A group's rows are therefore read for their norms, and again, from L2, by
// warps that each keep one head of the group in registers: eight lanes for a key, four keys a lane.
#pragma once

#include "device/packing/int8_heads.cuh"
#include "device/packing/norm_rope.cuh"

namespace thor_trt {

class Int8KeyBlock {
  static constexpr int kHeadsPerWarp = kWarp / kLanesPerHead, kKeysAtOnce = kHeadsPerWarp;
  static constexpr int kOwnKeys = kKeysPerScale / kKeysAtOnce;
  static constexpr int kQuads = kLaneChannels / 4;  // Of a lane's channels.
  using Layout = Tiles<Format::kE4m3>;
  using Quads = Floats<4>[kQuads][kLanesPerHead];  // A head, in an order without bank conflicts.

  // Consecutive groups alternate between two of these, so each needs one barrier.
  struct Group {
    Quads rotations[kKeysPerScale];
    float squares[NormRope::kMaxThreads / kWarp][kKeysPerScale];
  };
  struct Head {
    Quads typical, sums;
  };

 public:
  static int shared_bytes(int heads) { return 2 * sizeof(Group) + heads * sizeof(Head); }

  __device__ Int8KeyBlock(const PackQueriesAndKeys& args, int slice)
      : args_(args),
        slice_(slice),
        block_(slice / args.slices),
        first_head_(__shfl_sync(kAllLanes, threadIdx.x / kWarp * kHeadsPerWarp, 0)),
        groups_(dynamic_shared<Group>()) {}

  // `typical` is that of the thread's channels in NormRope.
  __device__ __forceinline__ void pack(const LaneChannels& typical) const {
    const int own_head = threadIdx.x / kLanesPerHead;
    const bool active = own_head < args_.layout.heads;
#pragma unroll
    for (int quad = 0; quad < kQuads && active; ++quad) {
      head(own_head).typical[quad][part()] = load<Floats<4>>(typical.items + 4 * quad);
      head(own_head).sums[quad][part()] = {};
    }
    const int groups = kScalesPerKeyBlock / args_.slices, first = slice_ % args_.slices * groups;
#pragma unroll 1
    for (int group = first; group < first + groups; ++group) {
      start_rotations(group);
      add_squares(group);
      wait_for_copies<0>();
      __syncthreads();
      const Floats<kOwnKeys> factors = norm_factors(group);
#pragma unroll 1
      for (int h = first_head_; h < end_head(); ++h) pack_head(group, h, factors);
    }
    __syncwarp();
    if (!args_.key.sums || !active) return;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int64_t row = (batch_head(own_head) * kLanesPerHead + part()) * kQuads + quad;
      store(args_.key.sums + (row * blocks() * args_.slices + slice_) * 4,
            head(own_head).sums[quad][part()]);
    }
  }

 private:
  __device__ static int part() { return threadIdx.x % kLanesPerHead; }
  __device__ static int row() { return threadIdx.x / kLanesPerHead % kKeysAtOnce; }
  __device__ static int member(int own_key) { return own_key * kKeysAtOnce + row(); }
  __device__ int end_head() const { return min(first_head_ + kHeadsPerWarp, args_.layout.heads); }
  __device__ int blocks() const { return args_.key.tiles.padded_tokens / kKeyBlock; }
  __device__ int64_t batch_head(int h) const { return blockIdx.y * args_.layout.heads + h; }
  __device__ Head& head(int h) const { return reinterpret_cast<Head*>(groups_ + 2)[h]; }
  __device__ int token(int group, int member) const {
    return block_ * kKeyBlock + key_with_scale(group, member);
  }

  // A pad repeats its group's first key, and so does not change the scale. A group of pads repeats
  // the last key: masked scores must have a scale that is not far below every real key's.
  __device__ int source_token(int group, int member) const {
    const int last = args_.key.rows.tokens - 1;
    return token(group, member) <= last ? token(group, member) : min(token(group, 0), last);
  }

  __device__ const uint8_t* channels(int group, int own_key, int h) const {
    const HeadRows& rows = args_.key.rows;
    return rows.data + blockIdx.y * rows.batch_bytes +
           source_token(group, member(own_key)) * rows.row_bytes + 2 * h * kHeadWidth;
  }

  __device__ void start_rotations(int group) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int i = threadIdx.x / kWarp; i < kKeysPerScale; i += blockDim.x / kWarp) {
      Floats<4>& target = groups_[group % 2].rotations[i][lane % kQuads][lane / kQuads];
      if (args_.rope) {
        copy_chunk_async(&target, args_.rope + source_token(group, i) * kHeadWidth + 4 * lane);
      } else {
        target = {1, 0, 1, 0};
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void add_squares(int group) const {
    constexpr int kChunks = 2 * kHeadsPerWarp, kPitch = kLanesPerHead * kChunkBytes;
    const int chunks = 2 * (end_head() - first_head_);
#pragma unroll 1
    for (int first = 0; first < kOwnKeys; first += 2) {
      Words<4> words[2][kChunks] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint8_t* source = channels(group, first + i, first_head_) + part() * kChunkBytes;
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          if (c < chunks) words[i][c] = load<Words<4>>(source + c * kPitch);
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float sum = lane_sum<kLanesPerHead>(
            sum_of_squares(unpack_bf16(bit_cast<Words<4 * kChunks>>(words[i]))));
        if (part() == 0) groups_[group % 2].squares[threadIdx.x / kWarp][member(first + i)] = sum;
      }
    }
  }

  __device__ Floats<kOwnKeys> norm_factors(int group) const {
    float squares = 0;
#pragma unroll 2
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp)
      squares += groups_[group % 2].squares[warp][threadIdx.x % kKeysPerScale];
    const float factor =
        rsqrtf(squares * (1.0f / (args_.layout.heads * kHeadWidth)) + args_.epsilon);
    Floats<kOwnKeys> factors;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) factors[i] = __shfl_sync(kAllLanes, factor, member(i));
    return factors;
  }

  __device__ __forceinline__ void pack_head(int group, int h,
                                            const Floats<kOwnKeys>& factors) const {
    using Raw = Vector<Words<2>, kQuads>;
    Raw raw[kOwnKeys];
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const auto* source = reinterpret_cast<const uint4*>(channels(group, i, h)) + 2 * part();
      raw[i] = bit_cast<Raw>(Vector<uint4, 2>{__ldcs(source), __ldcs(source + 1)});
    }
    const auto gains = load<Raw>(args_.key.gain + 2 * (h * kHeadWidth + part() * kLaneChannels));

    LaneChannels x[kOwnKeys];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Floats<4> gain = unpack_bf16(gains[quad]), typical = head(h).typical[quad][part()];
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        Floats<4> y = unpack_bf16(raw[i][quad]);
#pragma unroll
        for (int c = 0; c < 4; ++c) y[c] *= gain[c];
        rotate_pairs(y, groups_[group % 2].rotations[member(i)][quad][part()]);
#pragma unroll
        for (int c = 0; c < 4; ++c) x[i][4 * quad + c] = fmaf(y[c], factors[i], -typical[c]);
      }
    }

    float largest = 0;
#pragma unroll
    for (LaneChannels& key : x) {
      mix_channels(key);
      largest = max_or_nan(largest, largest_magnitude<kLaneChannels>(key.items));
    }
    add_to_sums(group, h, x);
    const Int8Rounding rounding(
        __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest))));
    const HeadTiles& tiles = args_.key.tiles;
    uint8_t* target = Layout::at(tiles, batch_head(h), block_ * kKeyBlock);
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      store(target + Layout::token_offset(key_with_scale(group, member(i)), part()),
            rounding.pack(x[i]));
    }
    if (threadIdx.x % kWarp == 0)
      tiles.scales[(batch_head(h) * blocks() + block_) * kScalesPerKeyBlock + group] =
          rounding.scale();
  }

  __device__ __forceinline__ void add_to_sums(int group, int h,
                                              const LaneChannels (&x)[kOwnKeys]) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      Floats<4> sums{};
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const float weight = token(group, member(i)) < args_.key.rows.tokens;
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[c] = fmaf(x[i][4 * quad + c], weight, sums[c]);
      }
      head(h).sums[quad][part()][row()] += sum_over_rows(sums);
    }
  }

  // Over a warp's four rows of lanes. Row r gets the total of `values[r]`.
  __device__ static float sum_over_rows(const Floats<4>& values) {
    const auto fold = [](float a, float b, int distance) {
      const bool upper = threadIdx.x & distance;
      return (upper ? b : a) + __shfl_xor_sync(kAllLanes, upper ? a : b, distance);
    };
    return fold(fold(values[0], values[2], 2 * kLanesPerHead),
                fold(values[1], values[3], 2 * kLanesPerHead), kLanesPerHead);
  }

  const PackQueriesAndKeys& args_;
  int slice_, block_, first_head_;
  Group* groups_;
};

}  // namespace thor_trt
