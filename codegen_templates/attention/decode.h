// Attention for a few queries against many keys, as in decoding a token.
//
// Each query is a part. The lanes of its scores are keys, and those of its output are the width.
#pragma once

#include "attention/exponentials.h"
#include "attention/plan.h"
#include "matmul/packing.h"

namespace safe::tuned::attention {

// One row of `left` times rows of `right` that lie `right_gap` apart.
struct RowTiles : PlainTiles {
  static constexpr int most_rows = 1, most_vectors = 4;
  static constexpr bool may_be_unfused = false;  // it takes such steps itself

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    const auto add = [&](auto is_fused) SAFE_LAMBDA {
      for (int64_t n = 0, k = step.first; n < step.count; ++n, k += step.stride) {
        const float* const from = tile.right + k * tile.right_gap;
        SAFE_EACH_SUM {
          __builtin_prefetch(from + 8 * tile.right_gap + j * lanes);
          accumulate<is_fused>(sums[i][j], splat<lanes>(tile.left[k]), read_vector<Floats>(from + j * lanes));
        }
      }
    };
    step.fused ? add(std::true_type{}) : add(std::false_type{});
  }
};

struct Decode : Blocks {
  const int64_t parts, heads_of_a_thread;
  Decode(const int64_t* words, const Call& call)
      : Blocks(words, call),
        parts(plan.batch * plan.heads * plan.queries),
        heads_of_a_thread(aten_share(plan.batch * plan.heads, granted_team(0), 1)) {}

  // On AMD, MKL peels off the results that lie before a 16-byte boundary, and adds them in another
  // order. ATen's threads have their buffers one after another, each with the sums last.
  int64_t peeled(int64_t batch, int64_t head) const {
    const int64_t thread = (batch * plan.heads + head) / heads_of_a_thread;
    return plan.peels ? -(thread + 1) * plan.queries * (lesser(plan.keys, key_block) + 2) & 3 : 0;
  }
};

// The width is a whole number of vectors.
class DecodeHand {
 public:
  DecodeHand(const Decode& job, Member& member)
      : job_(job),
        plan_(job.plan),
        member_(member),
        room_(plan_.width * (1 + turned_keys) + key_block + 2 * turned_keys),
        sums_(room_.data),
        turned_(sums_ + plan_.width),
        scores_(turned_ + plan_.width * turned_keys) {}
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const Plan& plan = plan_;
    const int64_t query = index % plan.queries, head = index / plan.queries % plan.heads;
    const int64_t batch = index / plan.queries / plan.heads, key_head = head / plan.heads_per_key;
    const float* const mask = job_.operand(3, plan.mask, batch, head, query);
    float top = -infinity, total = 0;
    for (int64_t key = 0; key < plan.keys; key += key_block) {
      const int64_t length = lesser(key_block, plan.keys - key);
      const Block& block = job_.block(query >= plan.edge, key, length);
      score(block, job_.operand(0, plan.query, batch, head, query),
            job_.operand(1, plan.key, batch, key_head, key), length);
      const float new_top = greater_of(top, scale(job_.call.operands[3] ? mask + key : nullptr, length));
      const float sum = exponentiate(new_top == -infinity ? 0 : new_top, length);
      const float factor = key ? each_lane<float>(libm::expf, splat<4>(new_top == -infinity ? 0 : top - new_top), 1)[0] : 0;
      total = plan.arithmetic.fuses_sum ? fma(factor, total, sum) : sum + factor * total;
      top = new_top;
      const float* const values = job_.operand(2, plan.value, batch, key_head, key);
      const Four so_far = key ? read_vector<Four>(sums_) * factor : -Four{};
      add_values(block.of_output(), values, key ? factor : 1);
      if (const int32_t peeled = job_.peeled(batch, head))
        write_vector(sums_, iota<Bits<Four>>() < peeled ? add_peeled(so_far, values, length) : read_vector<Four>(sums_));
    }
    const bool sees_nothing = total == 0;
    const float share = sees_nothing ? 1 : 1 / total, zero = sees_nothing && plan.positive_zeros ? 0.0f : -0.0f;
    for (int64_t at = 0; at < plan.width; at += lanes) {
      const Floats sums = read_vector<Floats>(sums_ + at) + zero;
      member_.doubts.look_at(sums);
      write_vector(job_.result(0, plan.out, batch, head, query) + at, sums * share);
    }
    if (job_.call.results[1])
      *job_.result(1, plan.logs, batch, head, query) = sees_nothing ? 0 : top + each_lane<float>(libm::logf, splat<4>(total), 1)[0];
  }

 private:
  using Four = Vec<float, 4>;
  static constexpr int turned_keys = RowTiles::most_vectors * lanes;

  void score(const Block& block, const float* query, const float* keys, int64_t length) {
    const int64_t line = plan_.key.row;
    for (int64_t key = 0, count; key < length; key += count) {
      count = lesser<int64_t>(turned_keys, block.alike(key, length));
      for (int64_t at = 0; at < count; at += lanes) {
        const float* const from = keys + (key + at) * line;
        for (int64_t row = lanes; row < 2 * lanes; ++row) {
          for (int64_t k = 0; k < plan_.width; k += 16) __builtin_prefetch(from + row * line + k);
        }
        matmul::pack_by_turning(from, line, count - at, plan_.width, turned_ + at, turned_keys);
      }
      Tile tile{query, 0, 1, turned_, turned_keys, {}, scores_ + key};
      follow<RowTiles>(block.of_scores(key), tile, divide_up(count, lanes));
    }
  }

  int64_t in_whole_vectors(int64_t length) const {
    return length / plan_.arithmetic.vector_lanes * plan_.arithmetic.vector_lanes;
  }

  // Scales and masks the scores, and returns the largest. Those past the end become -infinity.
  float scale(const float* mask, int64_t length) {
    const Floats factor = splat<lanes>(plan_.scale()), nothing = splat<lanes>(-infinity);
    Floats top = nothing;
    for (int64_t key = 0; key < length; key += lanes) {
      const auto keys = iota<Bits<Floats>>() + int32_t(key);
      const Floats raw = keys < int32_t(length) ? read_vector<Floats>(scores_ + key) : Floats{};
      Floats score = raw * factor;
      if (mask) {
        const Floats shift = load_up_to<lanes>(mask + key, length - key);
        const Floats fused = fma(raw, factor, shift), unfused = score + shift;
        score = keys < int32_t(in_whole_vectors(length))
                    ? (plan_.arithmetic.fuses_mask ? fused : unfused)
                    : (plan_.arithmetic.fuses_mask_in_tail ? fused : unfused);
      }
      score = keys < int32_t(length) ? score : nothing;
      member_.doubts.look_at((score < infinity) & (raw > -infinity) ? factor : nothing);
      top = larger_or_second(top, score);
      write_vector(scores_ + key, score);
    }
    return fold_halves(top, [](auto a, auto b) SAFE_LAMBDA { return a > b ? a : b; });
  }

  float exponentiate(float top, int64_t length) {
    const int64_t whole = in_whole_vectors(length);
    Floats tail[16 / lanes];
    for (int at = 0; at < 16 / lanes; ++at) {
      const int64_t key = whole + at * lanes;
      tail[at] = scalar_exp(key < length ? load_up_to<lanes>(scores_ + key, length - key) - top : Floats{});
    }
    for (int64_t key = 0; key < whole; key += lanes)
      write_vector(scores_ + key, vector_exp(read_vector<Floats>(scores_ + key) - top));
    __builtin_memcpy(scores_ + whole, tail, sizeof tail);
    float sum = plan_.arithmetic.vector_lanes == 16 ? in_lanes<16>(whole) : in_lanes<8>(whole);
    for (int64_t key = whole; key < length; ++key) sum += scores_[key];
    return sum;
  }

  template <int L>
  float in_lanes(int64_t count) const {
    Vec<float, L> sums{};
    for (int64_t key = 0; key < count; key += L) sums += read_vector<Vec<float, L>>(scores_ + key);
    return fold_halves(sums, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
  }

  void add_values(const Order& order, const float* values, float factor) {
    for (int64_t at = 0; factor != 1 && at < plan_.width; at += lanes)
      write_vector(sums_ + at, read_vector<Floats>(sums_ + at) * factor);
    for (int64_t at = 0; at < plan_.width; at += turned_keys) {
      Tile tile{scores_, 0, 1, values + at, plan_.value.row, {sums_ + at, 0, lanes}, sums_ + at};
      follow<RowTiles>(order, tile, lesser<int64_t>(turned_keys, plan_.width - at) / lanes);
    }
  }

  // Of each eight terms, the last four are added up on their own.
  Four add_peeled(Four sum, const float* values, int64_t length) const {
    const auto term = [&](int64_t k) SAFE_LAMBDA { return read_vector<Four>(values + k * plan_.value.row) * scores_[k]; };
    int64_t k = 0;
    for (; k + 8 <= length; k += 8)
      sum = sum + term(k) + term(k + 1) + term(k + 2) + term(k + 3) + (term(k + 4) + term(k + 5) + term(k + 6) + term(k + 7));
    for (; k < length; ++k) sum += term(k);
    return sum;
  }

  const Decode& job_;
  const Plan& plan_;
  Member& member_;
  Workspace room_;
  float *const sums_, *const turned_, *const scores_;
};

template <class T>
int decode_attention(const int64_t* plan, const Call* call) {
  return run_parts<DecodeHand>(Decode(plan, *call), *call);
}

}  // namespace safe::tuned::attention
