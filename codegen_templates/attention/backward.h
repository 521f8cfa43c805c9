// The gradients of attention, with the arithmetic of ATen's flash kernel.
//
// The operands are those of the forward pass, and then the output's gradient, the output and the
// logarithms. The results are the gradients of the queries, the keys and the values.
//
// ATen adds each block's products to gradients that start as +0, so no gradient is ever -0.
#pragma once

#include "attention/plan.h"
#include "attention/scaled_products.h"
#include "matmul/packing.h"

namespace safe::tuned::attention_backward {

// How ATen multiplies for one block of queries and of keys.
struct Products {
  int64_t scores_scaled, queries_scaled, keys_scaled;  // each is a `Scaled`
  Block block;  // its output's order is that of the queries' gradients. That of the keys' follows.

  const Order& of_keys() const { return block.of_output().next(); }
  const Products& next() const { return *reinterpret_cast<const Products*>(of_keys().end()); }
};

struct BackwardPlan {
  int64_t batch, heads, heads_per_key, queries, keys, width;
  Heads query, key, value, mask, out_gradient, out, logs, query_gradient, key_gradient, value_gradient;
  int64_t is_causal, scale_bits, query_block;
  int64_t dot_lanes, fuses_dot;  // of each output's product with its gradient
  // Three more follow: for ATen's first and last block of queries, with its first and last of keys.
  Products products;
};

// A part is one head of keys and values, whose gradients add up over its queries in turn.
struct Backward {
  const BackwardPlan& plan;
  const Call& call;
  const int64_t key_heads, parts, shares;
  const Products* products[2][2];
  static constexpr unsigned watched = 0;
  static bool doubts_plus_zero() { return false; }

  Backward(const int64_t* words, const Call& call)
      : plan(*reinterpret_cast<const BackwardPlan*>(words)),
        call(call),
        key_heads(plan.heads / plan.heads_per_key),
        parts(plan.batch * key_heads),
        shares(share_count(5 * plan.batch * plan.heads * plan.queries * plan.keys * plan.width)) {
    const Products* next = &plan.products;
    for (auto& side : products) {
      for (auto& one : side) one = std::exchange(next, &next->next());
    }
  }
};

class BackwardHand {
  static constexpr int64_t chunk_pitch = tile_width + lanes;

 public:
  BackwardHand(const Backward& job, Member& member)
      : job_(job),
        plan_(job.plan),
        member_(member),
        line_(round_up(plan_.width, lanes)),
        turned_pitch_(matmul::staged_pitch(plan_.keys + lanes)),
        block_pitch_(matmul::staged_pitch(lesser(plan_.keys, key_block) + lanes)),
        room_(lay_out(nullptr)) {
    lay_out(room_.data);
  }
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const BackwardPlan& plan = plan_;
    batch_ = index / job_.key_heads, key_head_ = index % job_.key_heads;
    turn(operand(1, plan.key, key_head_, 0), turned_keys_);
    turn(operand(2, plan.value, key_head_, 0), turned_values_);
    clear(key_sums_, plan.keys), clear(value_sums_, plan.keys);
    for (head_ = key_head_ * plan.heads_per_key; head_ < (key_head_ + 1) * plan.heads_per_key; ++head_) {
      for (first_ = 0; first_ < plan.queries; first_ += plan.query_block) run_queries();
    }
    write(key_sums_, plan.keys, 1, plan.key_gradient, key_head_, 0);
    write(value_sums_, plan.keys, 2, plan.value_gradient, key_head_, 0);
  }

 private:
  // Returns the number of floats. Each matrix has a spare row, as `ScaledProducts` asks.
  int64_t lay_out(float* room) {
    int64_t used = 0;
    const auto take = [&](int64_t floats) { return room + std::exchange(used, used + round_up(floats, lanes)); };
    const int64_t rows = plan_.query_block + 1;
    turned_keys_ = take(plan_.width * turned_pitch_), turned_values_ = take(plan_.width * turned_pitch_);
    key_sums_ = take((plan_.keys + 1) * line_), value_sums_ = take((plan_.keys + 1) * line_);
    query_sums_ = take(rows * line_), dots_ = take(rows);
    weights_ = take(rows * chunk_pitch), slopes_ = take(rows * block_pitch_);
    const int64_t most_terms = greater_of(plan_.width, key_block);
    products_ = {bit_cast<float>(uint32_t(plan_.scale_bits)), take(most_terms * tile_rows), take(most_terms * tile_width)};
    return used;
  }

  Rows operand(int index, const Heads& steps, int64_t head, int64_t row) const {
    return {static_cast<const float*>(job_.call.operands[index]) + steps.place(batch_, head, row), steps.row};
  }
  void clear(float* sums, int64_t rows) const { __builtin_memset(sums, 0, (rows + 1) * line_ * sizeof(float)); }

  // Masked keys are left out. ATen multiplies their slopes by zero, which must then be finite.
  void doubt_if_large(Rows rows, int64_t count) {
    Floats nans{};
    for (int64_t row = 0; row < count; ++row) {
      Floats own{};
      for (int64_t at = 0; at < plan_.width; at += lanes)
        accumulate<true>(own, load_up_to<lanes>(rows.at(row) + at, plan_.width - at) * 0x1p92f, Floats{});
      nans += own;
    }
    member_.doubts.look_at(nans);
  }

  void turn(Rows rows, float* to) {
    doubt_if_large(rows, plan_.keys);
    for (int64_t at = 0; at < plan_.keys; at += lanes)
      matmul::pack_by_turning(rows.at(at), rows.line, plan_.keys - at, plan_.width, to + at, turned_pitch_);
  }

  template <int L>
  float dot(const float* a, const float* b) const {
    Vec<float, L> sums{};
    for (int64_t at = 0; at < plan_.width; at += L) {
      const auto x = load_up_to<L>(a + at, plan_.width - at), y = load_up_to<L>(b + at, plan_.width - at);
      sums = plan_.fuses_dot ? fma(x, y, sums) : sums + x * y;
    }
    return fold_halves(sums, [](auto x, auto y) SAFE_LAMBDA { return x + y; });
  }

  void run_queries() {
    const BackwardPlan& plan = plan_;
    count_ = lesser(plan.query_block, plan.queries - first_);
    queries_ = operand(0, plan.query, head_, first_), gradients_ = operand(4, plan.out_gradient, head_, first_);
    logs_ = operand(6, plan.logs, head_, first_);
    const Rows outputs = operand(5, plan.out, head_, first_);
    doubt_if_large(queries_, count_), doubt_if_large(gradients_, count_), doubt_if_large(outputs, count_);
    for (int64_t row = 0; row < count_; ++row) {
      const float *const a = gradients_.at(row), *const b = outputs.at(row);
      dots_[row] = plan.dot_lanes == 16 ? dot<16>(a, b) : dot<8>(a, b);
      member_.doubts.look_at(splat<lanes>(*logs_.at(row) * 0 + 1));
    }
    clear(query_sums_, count_);
    const int64_t seen = keys_seen();
    for (int64_t key = 0; key < seen; key += key_block) {
      const Products& how = *job_.products[first_ + count_ == plan.queries][key + key_block >= plan.keys];
      const int64_t limit = lesser(key_block, seen - key);
      for (int64_t at = 0; at < limit; at += tile_width) run_keys(how, key, at, lesser<int64_t>(tile_width, limit - at));
      products_.add(how.block.of_output(), Scaled(how.queries_scaled), {slopes_, block_pitch_, 1},
                    operand(1, plan.key, key_head_, key), {count_, plan.width, limit}, query_sums_, line_);
    }
    write(query_sums_, count_, 0, plan.query_gradient, head_, first_);
  }

  // It is a whole number of vectors, or all of them.
  int64_t keys_seen() const {
    if (plan_.is_causal) return lesser(plan_.keys, round_up(first_ + count_, lanes));
    if (!job_.call.operands[3]) return plan_.keys;
    const Rows mask = operand(3, plan_.mask, head_, first_);
    for (int64_t seen = plan_.keys, at; seen; seen = at) {
      at = (seen - 1) / lanes * lanes;
      for (int64_t row = mask.line ? count_ : 1; row--;) {
        const Floats shifts = load_up_to<lanes>(mask.at(row) + at, seen - at);
        if (any_lane(to_mask(shifts != -infinity), int(seen - at))) return seen;
      }
    }
    return 0;
  }

  // `count` keys, which start `at` so many into the block that starts with `first_key`.
  void run_keys(const Products& how, int64_t first_key, int64_t at, int64_t count) {
    const int64_t key = first_key + at, width = plan_.width;
    const auto against_keys = [&](Scaled scaled, Rows left, const float* turned, float* out, int64_t pitch) {
      for (int64_t first = 0, alike; first < count; first += alike) {
        alike = how.block.alike(at + first, at + count);
        products_.set(how.block.of_scores(at + first), scaled, {left.data, left.line, 1},
                      {turned + key + first, turned_pitch_}, {count_, alike, width}, out + first, pitch);
      }
    };
    const Scaled scaled = Scaled(how.scores_scaled);
    against_keys(scaled == Scaled::sums ? Scaled::nothing : scaled, queries_, turned_keys_, weights_, chunk_pitch);
    against_keys(Scaled::nothing, gradients_, turned_values_, slopes_ + at, block_pitch_);
    weigh(key, count, scaled == Scaled::sums ? products_.scale : 1, slopes_ + at);
    products_.add(how.of_keys(), Scaled::nothing, {weights_, 1, chunk_pitch}, gradients_,
                  {count, width, count_}, value_sums_ + key * line_, line_);
    products_.add(how.of_keys(), Scaled(how.keys_scaled), {slopes_ + at, 1, block_pitch_}, queries_,
                  {count, width, count_}, key_sums_ + key * line_, line_);
  }

  // Turns scores into weights, and the gradients of the weights into those of the scores.
  [[gnu::noinline]] void weigh(int64_t key, int64_t count, float scale, float* slopes) {
    const Rows mask = job_.call.operands[3] ? operand(3, plan_.mask, head_, first_) : Rows{};
    float* weights = weights_;
    for (int64_t row = 0; row < count_; ++row, weights += chunk_pitch, slopes += block_pitch_) {
      const int64_t seen = plan_.is_causal ? lesser(count, first_ + row + 1 - key) : count;
      const float log = *logs_.at(row), dot = dots_[row];
      for (int64_t at = 0; at < count; at += lanes) {
        Floats weight{};
        if (at < seen) {
          Floats score = read_vector<Floats>(weights + at) * scale;
          if (mask.data) score += load_up_to<lanes>(mask.at(row) + key + at, count - at);
          weight = inline_exp(iota<Bits<Floats>>() < int32_t(seen - at) ? score - log : splat<lanes>(-infinity));
        }
        write_vector(weights + at, weight);
        write_vector(slopes + at, weight * (read_vector<Floats>(slopes + at) - dot));
      }
    }
  }

  void write(const float* sums, int64_t rows, int result, const Heads& steps, int64_t head, int64_t row) {
    float* to = static_cast<float*>(job_.call.results[result]) + steps.place(batch_, head, row);
    Doubts doubts = member_.doubts;
    for (; rows; --rows, sums += line_, to += steps.row) {
      for (int64_t at = 0; at < plan_.width; at += lanes) {
        doubts.look_at(read_vector<Floats>(sums + at), plan_.width - at);
        store_spaced(to + at, 1, read_vector<Floats>(sums + at), plan_.width - at);
      }
    }
    member_.doubts = doubts;
  }

  const Backward& job_;
  const BackwardPlan& plan_;
  Member& member_;
  const int64_t line_, turned_pitch_, block_pitch_;
  float *turned_keys_, *turned_values_, *key_sums_, *value_sums_, *query_sums_, *dots_, *weights_, *slopes_;
  ScaledProducts products_;
  Workspace room_;
  int64_t batch_, key_head_, head_, first_, count_;
  Rows queries_, gradients_, logs_;
};

template <class T>
int flash_attention_backward(const int64_t* plan, const Call* call) {
  return run_parts<BackwardHand>(Backward(plan, *call), *call);
}

}  // namespace safe::tuned::attention_backward
