// What one call of attention is to do. Its operands are the queries, keys, values and the mask.
// Its results are the output and, if it is wanted, the logarithm of each row's sum.
#pragma once

#include "tuned/team.h"
#include "tuned/tile.h"

namespace safe::tuned::attention {

// ATen takes this many keys at a time, and rescales what it has summed so far.
constexpr int64_t key_block = 512;

// In elements.
struct Heads {
  int64_t batch, head, row;

  int64_t place(int64_t b, int64_t h, int64_t r) const { return b * batch + h * head + r * row; }
};

// What ATen's compiler made of the softmax.
struct Arithmetic {
  int64_t vector_lanes;  // keys beyond the last whole vector take the scalar path
  int64_t fuses_mask, fuses_mask_in_tail, fuses_sum;
  int64_t has_rough_exp, sum_vectors;  // in 16 bits, two vectors take the weights by turns
};

// The orders of the two products, for one block of queries and of keys.
struct Block {
  int64_t key_edge;
  // Of the scores. Three follow it: for the keys from the edge on, for the second of those, and for
  // the output.
  Order order;

  const Order& of_scores(int64_t key) const {
    return key < key_edge ? order : key == key_edge + 1 ? order.next().next() : order.next();
  }
  // How many keys from this one on, and before `end`, take one order.
  int64_t alike(int64_t key, int64_t end) const {
    return lesser(end, key < key_edge ? key_edge : key <= key_edge + 1 ? key + 1 : end) - key;
  }
  const Order& of_output() const { return order.next().next().next(); }
  const Block& next() const { return *reinterpret_cast<const Block*>(of_output().end()); }
};

struct Plan {
  int64_t batch, heads, heads_per_key, queries, keys, width;
  Heads query, key, value, mask, out, logs;
  int64_t is_causal, scale_bits;
  int64_t positive_zeros;  // eager is known to give +0 to a query that sees no key
  int64_t edge;  // the queries from here on, which are ATen's last block, have orders of their own
  int64_t peels;  // see decode.h
  Arithmetic arithmetic;
  // Five more follow: before and after the edge, for the first, a later whole and a short last block.
  Block block;

  float scale() const { return bit_cast<float>(uint32_t(scale_bits)); }
};

constexpr float infinity = __builtin_inff();

// A plan with its memory, and the way to each of its blocks' orders.
struct Blocks {
  const Plan& plan;
  const Call& call;
  const int64_t shares;
  static constexpr unsigned watched = 0;
  static bool doubts_plus_zero() { return false; }

  Blocks(const int64_t* words, const Call& call)
      : plan(*reinterpret_cast<const Plan*>(words)),
        call(call),
        shares(share_count(2 * plan.batch * plan.heads * round_up(plan.queries, 8) * plan.keys * plan.width)) {
    const Block* next = &plan.block;
    for (auto& side : blocks_) {
      for (auto& block : side) block = std::exchange(next, &next->next());
    }
  }

  const Block& block(bool is_edge, int64_t first_key, int64_t length) const {
    return *blocks_[is_edge][first_key == 0 ? 0 : length == key_block ? 1 : 2];
  }
  template <class T = float>
  const T* operand(int index, const Heads& steps, int64_t batch, int64_t head, int64_t row) const {
    return static_cast<const T*>(call.operands[index]) + steps.place(batch, head, row);
  }
  template <class T = float>
  T* result(int index, const Heads& steps, int64_t batch, int64_t head, int64_t row) const {
    return static_cast<T*>(call.results[index]) + steps.place(batch, head, row);
  }

 private:
  const Block* blocks_[2][3];
};

}  // namespace safe::tuned::attention
