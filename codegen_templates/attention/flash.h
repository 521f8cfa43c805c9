// Attention with the arithmetic of ATen's flash kernel.
//
// A tile's lanes are queries. So keys and values are read where they lie, and the maximum and the
// sum of each row take no step across lanes.
#pragma once

#include "attention/exponentials.h"
#include "attention/plan.h"
#include "attention/tiles.h"
#include "matmul/packing.h"

namespace safe::tuned::attention {

struct Flash : Blocks {
  const int64_t tiles_before_edge, tiles, parts;
  // A mask that all heads share is turned once for them.
  const bool heads_come_first;

  Flash(const int64_t* words, const Call& call)
      : Blocks(words, call),
        tiles_before_edge(divide_up(plan.edge, tile_width)),
        tiles(tiles_before_edge + divide_up(plan.queries - plan.edge, tile_width)),
        parts(plan.batch * plan.heads * tiles),
        heads_come_first(call.operands[3] && !plan.mask.head && plan.keys <= key_block) {}
};

// In 16 bits, ATen computes in floats too, and rounds the weights before their product.
template <class T>
class FlashHand {
  static constexpr bool is_narrow = sizeof(T) == 2;

 public:
  FlashHand(const Flash& job, Member& member)
      : job_(job),
        plan_(job.plan),
        member_(member),
        block_(lesser(plan_.keys, key_block)),
        // A tile reads the sums of whole rows of tiles.
        room_((2 * plan_.width + tile_rows + 2 * block_) * tile_width +
              is_narrow * block_ * matmul::staged_pitch(plan_.width)),
        queries_(room_.data),
        sums_(queries_ + plan_.width * tile_width),
        scores_(sums_ + (plan_.width + tile_rows) * tile_width),
        mask_(scores_ + block_ * tile_width),
        widened_(mask_ + block_ * tile_width) {}
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const Plan& plan = plan_;
    const int64_t heads = plan.heads, tiles = job_.tiles;
    batch_ = index / (heads * tiles), index %= heads * tiles;
    head_ = job_.heads_come_first ? index % heads : index / tiles;
    const int64_t turn = job_.heads_come_first ? index / heads : index % tiles;
    const bool is_edge = turn >= job_.tiles_before_edge;
    const int64_t start = is_edge ? plan.edge : 0, total = is_edge ? plan.queries - plan.edge : plan.edge;
    const int64_t own = turn - is_edge * job_.tiles_before_edge, cuts = divide_up(total, tile_width);
    first_ = start + part_start(total, lanes, cuts, own);
    count_ = start + part_start(total, lanes, cuts, own + 1) - first_;
    vectors_ = divide_up(count_, lanes), pitch_ = vectors_ * lanes;

    turn_into(queries_, operand(0, plan.query, head_, first_), plan.query.row, plan.width);
    for (int j = 0; j < vectors_; ++j) tops_[j] = splat<lanes>(-infinity), totals_[j] = Floats{};
    const int64_t seen = plan.is_causal ? lesser(plan.keys, first_ + count_) : plan.keys;
    for (int64_t key = 0; key < seen; key += key_block) {
      const int64_t length = lesser(key_block, plan.keys - key);
      const Block& block = job_.block(is_edge, key, length);
      int64_t limit = lesser(length, seen - key);
      score(block, key, limit);
      limit = weigh(key, length, limit);
      add_values(block.of_output(), key, length, limit);
    }
    write_results();
  }

 private:
  const T* operand(int index, const Heads& steps, int64_t head, int64_t row) const {
    return job_.template operand<T>(index, steps, batch_, head, row);
  }

  // A block of keys or values. It is valid until the next is asked for.
  Rows as_floats(const T* from, int64_t line, int64_t count) const {
    if constexpr (!is_narrow) return {from, line};
    else matmul::stage(from, {0, line, 1}, count, 0, plan_.width, widened_);
    return {widened_, matmul::staged_pitch(plan_.width)};
  }

  [[gnu::noinline]] void turn_into(float* to, const T* rows, int64_t line, int64_t length) const {
    for (int64_t at = 0; at < count_; at += lanes)
      matmul::pack_by_turning(rows + at * line, line, count_ - at, length, to + at, pitch_);
  }

  void score(const Block& block, int64_t first_key, int64_t limit) {
    const Plan& plan = plan_;
    const int64_t head = head_ / plan.heads_per_key;
    const Rows keys = as_floats(operand(1, plan.key, head, first_key), plan.key.row, limit);
    const T* const values = operand(2, plan.value, head, first_key);
    StagedTiles::Tile tile{{nullptr, keys.line, 0, queries_, pitch_, {}, nullptr, pitch_}, 1, plan.width};
    for (int64_t key = 0; key < limit; key += tile.row_count) {
      tile.row_count = rows_of(block.alike(key, limit));
      tile.left = keys.data + key * keys.line, tile.out = scores_ + key * pitch_;
      for (int64_t row = key; row < key + tile.row_count; ++row) {
        for (int64_t at = 0; at < plan.width; at += 16) {
          __builtin_prefetch(keys.data + (row + 2 * tile_rows) * keys.line + at);
          __builtin_prefetch(values + row * plan.value.row + at, 0, 2);
        }
      }
      follow<StagedTiles>(block.of_scores(key), tile, vectors_);
    }
  }

  // Turns the scores of a block into weights. Returns the number of keys that can have any.
  int64_t weigh(int64_t first_key, int64_t length, int64_t limit) {
    const Plan& plan = plan_;
    const int64_t whole = length / plan.arithmetic.vector_lanes * plan.arithmetic.vector_lanes;
    const bool has_mask = job_.call.operands[3];
    if (has_mask) {
      const T* const mask = operand(3, plan.mask, head_, first_) + first_key;
      if (mask != turned_mask_ || count_ != turned_count_ || limit != turned_limit_)
        turn_into(mask_, mask, plan.mask.row, limit);
      turned_mask_ = mask, turned_count_ = count_, turned_limit_ = limit;
    }
    Floats tops[tile_vectors];
    for (int j = 0; j < vectors_; ++j) tops[j] = scale(j, first_key, whole, limit, has_mask);
    while (has_mask && limit > 1 && is_masked(limit - 1)) --limit;
    for (int j = 0; j < vectors_; ++j) {
      const Floats total = exponentiate(j, tops[j] == -infinity ? Floats{} : tops[j], whole, limit);
      if (first_key) {
        const Floats fall = tops[j] == -infinity ? Floats{} : tops_[j] - tops[j];
        const Floats factor = each_lane<float>(libm::expf, fall, lanes);
        totals_[j] = plan.arithmetic.fuses_sum ? fma(factor, totals_[j], total) : total + factor * totals_[j];
        for (float* at = sums_ + j * lanes; at < sums_ + plan.width * pitch_; at += pitch_)
          write_vector(at, read_vector<Floats>(at) * factor);
      } else {
        totals_[j] = total;
      }
      tops_[j] = tops[j];
    }
    return limit;
  }

  // Scales and masks one vector of queries' scores. Returns their largest so far.
  Floats scale(int j, int64_t first_key, int64_t whole, int64_t limit, bool has_mask) {
    const Floats factor = splat<lanes>(plan_.scale());
    const int64_t pitch = pitch_, diagonal = plan_.is_causal ? first_ + j * lanes - first_key : limit;
    float* const scores = scores_ + j * lanes;
    const float* const mask = mask_ + j * lanes;
    Floats top = tops_[j], other_top = top;
    Bits<Floats> is_odd{};
    const auto each_key = [&](int64_t first, int64_t last, auto scaled) SAFE_LAMBDA {
      for (int64_t key = first; key < last; ++key) {
        Floats score = read_vector<Floats>(scores + key * pitch);
        is_odd |= score == -infinity;
        if (key > diagonal)
          score = iota<Bits<Floats>>() < int32_t(key - diagonal) ? splat<lanes>(-infinity) : score;
        score = scaled(score, mask + key * pitch);
        is_odd |= ~(score < infinity);
        top = std::exchange(other_top, larger_or_second(top, score));
        write_vector(scores + key * pitch, score);
      }
    };
    const auto masked = [&](int64_t first, int64_t last, bool is_fused) SAFE_LAMBDA {
      each_key(first, last, [&](Floats score, const float* at) SAFE_LAMBDA {
        const Floats shift = read_vector<Floats>(at);
        return is_fused ? fma(score, factor, shift) : score * factor + shift;
      });
    };
    if (has_mask) {
      masked(0, lesser(whole, limit), plan_.arithmetic.fuses_mask);
      masked(whole, limit, plan_.arithmetic.fuses_mask_in_tail);
    } else {
      each_key(0, limit, [&](Floats score, const float*) SAFE_LAMBDA { return score * factor; });
    }
    member_.doubts.look_at(is_odd ? splat<lanes>(infinity) : factor);
    return larger_or_second(top, other_top);
  }

  bool is_masked(int64_t key) const {
    for (int j = 0; j < vectors_; ++j) {
      if (any_lane(to_mask(read_vector<Floats>(scores_ + key * pitch_ + j * lanes) != -infinity))) return false;
    }
    return true;
  }

  // ATen adds each whole vector of a row's weights to lanes, folds those in halves, and goes on
  // with the rest one by one.
  Floats exponentiate(int j, Floats top, int64_t whole, int64_t limit) {
    const int64_t width = plan_.arithmetic.vector_lanes * plan_.arithmetic.sum_vectors, pitch = pitch_;
    float* at = scores_ + j * lanes;
    Floats partial[32];
    for (int64_t lane = 0; lane < width; ++lane) partial[lane] = Floats{};
    int64_t key = 0;
    for (const int64_t end = lesser(whole, limit); key < end; ++key, at += pitch) {
      const Floats fall = read_vector<Floats>(at) - top;
      const Floats weight = is_narrow && plan_.arithmetic.has_rough_exp ? rough_exp(fall) : vector_exp(fall);
      partial[key & (width - 1)] += weight;
      write_vector(at, cast<T, float>(weight));
    }
    for (int64_t half = width / 2; half; half /= 2) {
      for (int64_t lane = 0; lane < half; ++lane) partial[lane] += partial[lane + half];
    }
    Floats total = partial[0];
    for (; key < limit; ++key, at += pitch) {
      const Floats weight = scalar_exp(read_vector<Floats>(at) - top);
      total += weight;
      write_vector(at, cast<T, float>(weight));
    }
    return total;
  }

  void add_values(const Order& order, int64_t first_key, int64_t length, int64_t limit) {
    const Plan& plan = plan_;
    const T* const values = operand(2, plan.value, head_ / plan.heads_per_key, first_key);
    Floats left_out{};  // ATen multiplies these by zero, which only a finite value survives
    for (int64_t key = limit; key < length; ++key) {
      for (int64_t at = 0; at < plan.width; at += lanes)
        accumulate<true>(left_out, load_up_to<lanes>(values + key * plan.value.row + at, plan.width - at), Floats{});
    }
    member_.doubts.look_at(left_out);
    const Rows seen = as_floats(values, plan.value.row, limit);
    StagedTiles::Tile tile{{nullptr, 1, 0, scores_, pitch_, {}, nullptr, pitch_}, seen.line, limit};
    for (int64_t at = 0; at < plan.width; at += tile.row_count) {
      const int64_t rows = tile.row_count = rows_of(plan.width - at);
      tile.left = seen.data + at, tile.out = sums_ + at * pitch_;
      tile.bias = {tile.out, pitch_, lanes};
      // A row past the end must repeat the last in its bias too.
      for (int64_t row = rows; first_key && row < tile_rows && rows % 2; ++row)
        __builtin_memcpy(tile.out + row * pitch_, tile.out + (rows - 1) * pitch_, pitch_ * sizeof(float));
      follow<StagedTiles>(order, tile, vectors_);
    }
  }

  void write_results() {
    const Plan& plan = plan_;
    Doubts doubts = member_.doubts;
    for (int j = 0; j < vectors_; ++j) {
      const int64_t rows = lesser<int64_t>(lanes, count_ - j * lanes);
      const auto sees_nothing = totals_[j] == 0;
      const Floats total = sees_nothing ? Floats{} + 1 : totals_[j], share = 1 / total;
      const Floats zero = plan.positive_zeros ? (sees_nothing ? Floats{} : -Floats{}) : -Floats{};
      T* const out = job_.template result<T>(0, plan.out, batch_, head_, first_ + j * lanes);
      for (int64_t at = 0; at < plan.width; at += lanes) {
        Floats block[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) {
          const Floats sums = read_vector<Floats>(sums_ + lesser(at + i, plan.width - 1) * pitch_ + j * lanes) + zero;
          doubts.look_at(sums);
          block[i] = sums * share;
        }
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) {
          if (i < rows) store_spaced(out + i * plan.out.row + at, 1, block[i], plan.width - at);
        }
      }
      if (!job_.call.results[1]) continue;
      const Floats logs = (sees_nothing ? Floats{} : tops_[j]) + each_lane<float>(libm::logf, total, rows);
      store_spaced(job_.result(1, plan.logs, batch_, head_, first_ + j * lanes), plan.logs.row, logs, rows);
    }
    member_.doubts = doubts;
  }

  const Flash& job_;
  const Plan& plan_;
  Member& member_;
  const int64_t block_;
  Workspace room_;
  float *const queries_, *const sums_, *const scores_, *const mask_, *const widened_;
  int64_t batch_, head_, first_, count_, vectors_, pitch_;
  const T* turned_mask_ = nullptr;
  int64_t turned_count_ = 0, turned_limit_ = 0;
  Floats tops_[tile_vectors], totals_[tile_vectors];
};

template <class T>
int flash_attention(const int64_t* plan, const Call* call) {
  return run_parts<FlashHand<T>>(Flash(plan, *call), *call);
}

}  // namespace safe::tuned::attention
