// Spreads the parts of a call over torch's threads, in one parallel region.
//
// A result's bits do not depend on which thread computes it, so any team gives the same answer.
#pragma once

#include "runtime/threads.h"
#include "tuned/entry.h"
#include "tuned/results.h"

namespace safe::tuned {

// A thread is worth waking for this many multiplications.
inline int64_t share_count(int64_t work) {
  return greater_of<int64_t>(1, lesser(thread_count(), work >> 15));
}

// Where part `index` of `parts` starts, if all but the last hold whole `unit`s.
SAFE_INLINE int64_t part_start(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  return lesser(total, divide_up(total, unit) * index / parts * unit);
}

SAFE_INLINE int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

// A thread's room for packed operands. It is kept between calls, since fresh pages fault.
class Workspace {
 public:
  explicit Workspace(int64_t floats) {
    Block& block = own_block();
    if (block.floats < floats) block.resize(floats);
    data = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(block.memory), 64));
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() {
    if (own_block().floats > most_kept) own_block().resize(0);
  }
  float* data;

 private:
  static constexpr int64_t most_kept = 1 << 19;
  struct Block {
    void* memory = nullptr;
    int64_t floats = 0;
    void resize(int64_t wanted) {
      __builtin_free(memory);
      memory = wanted ? __builtin_malloc((wanted + 2 * lanes) * sizeof(float) + 64) : nullptr;
      floats = memory ? wanted : 0;
    }
    ~Block() { resize(0); }
  };
  static Block& own_block() {
    static thread_local Block block;
    return block;
  }
};

// Each thread works through its own share of the parts, and then helps with the others'. So a core
// that is slowed by other work does not hold up the rest.
class Queue {
 public:
  Queue(int64_t parts, int64_t shares) : parts_(parts), shares_(shares), taken_(shares * apart) {
    for (int64_t share = 0; taken_ && share < shares; ++share) taken_.data[share * apart] = 0;
  }
  explicit operator bool() const { return bool(taken_); }

  // The next part for the thread of the share `own`, which has emptied `emptied` shares; or -1.
  // A helper takes a share's last part, so that the owner's streams of memory stay unbroken.
  int64_t take(int64_t own, int64_t& emptied) {
    for (; emptied < shares_; ++emptied) {
      const int64_t share = (own + emptied) % shares_;
      const int64_t first = parts_ * share / shares_, last = parts_ * (share + 1) / shares_;
      const int64_t one = emptied ? int64_t{1} << 32 : 1;
      const int64_t taken = __atomic_fetch_add(taken_.data + share * apart, one, __ATOMIC_RELAXED);
      const int64_t from_front = uint32_t(taken), from_back = taken >> 32;
      if (from_front + from_back < last - first)
        return emptied ? last - 1 - from_back : first + from_front;
    }
    return -1;
  }

 private:
  static constexpr int64_t apart = 16;  // no two counters lie in one cache line
  const int64_t parts_, shares_;
  Scratch<int64_t, 0> taken_;
};

// What one thread brings to each of its parts.
class Member {
 public:
  Member(const Call& call, unsigned watched) : call_(call), flags_(watched) {}

  Doubts doubts;

  // Hands a finished rectangle of results to the epilogue, while it is still in this core's cache.
  // Narrow ones that lie side by side wait for each other, since short runs are slow.
  template <class T>
  void finished(const T* first, int64_t rows, int64_t row_step, int64_t columns,
                int64_t column_step) {
    if (!call_.epilogue) return;
    const int64_t start = first - static_cast<const T*>(call_.results[0]);
    Runs next = column_step == 1 && columns > 1 ? Runs{start, rows, row_step, columns}
                : row_step == 1 || rows == 1    ? Runs{start, columns, column_step, rows}
                                                : Runs{};
    for (int64_t j = 0; !next.count && j < columns; ++j)
      run_epilogue({start + j * column_step, rows, row_step, 1});
    if (next.count == waiting_.count && next.gap == waiting_.gap &&
        next.start == waiting_.start + waiting_.length) {
      waiting_.length += next.length;
    } else {
      run_epilogue(std::exchange(waiting_, next));
    }
    if (waiting_.length >= long_enough || waiting_.length == waiting_.gap)
      run_epilogue(std::exchange(waiting_, {}));
  }

  Status leave() {
    const bool is_in_doubt = doubts.any() || flags_.raised(doubts.has_plus_zero());
    run_epilogue(waiting_);
    return has_failed_ ? failed : is_in_doubt ? in_doubt : done;
  }

 private:
  struct Runs {
    int64_t start, count, gap, length;
  };
  static constexpr int64_t long_enough = 256;

  [[gnu::noinline]] void run_epilogue(Runs runs) {
    if (!runs.count) return;
    if (runs.length == runs.gap) runs.length *= runs.count, runs.count = 1;
    has_failed_ |= !flags_.unwatched([&] {
      for (; runs.count; --runs.count, runs.start += runs.gap) {
        if (!call_.epilogue(call_.closure, runs.start, runs.start + runs.length)) return false;
      }
      return true;
    });
  }

  const Call& call_;
  const Flags flags_;
  Runs waiting_{};
  bool has_failed_ = false;
};

// A `Job` has `parts`, `shares`, `watched` and `doubts_plus_zero()`. Each thread makes a `Hand`
// of it, whose `run` takes one part. That must not be inlined, or arithmetic could cross flags.
template <class Hand, class Job>
int run_parts(const Job& job, const Call& call) {
  const int64_t shares = lesser(job.shares, job.parts);
  Queue queue(job.parts, shares);
  if (!queue || flushes_denormals()) return failed;
  bool is_in_doubt = false;
  const bool has_run = in_shares(shares, 1, [&](int64_t share, int64_t) {
    Member member(call, job.watched);
    Hand hand(job, member);
    if (!hand.has_memory()) return false;
    for (int64_t part, emptied = 0; (part = queue.take(share, emptied)) >= 0;) hand.run(part);
    const Status status = member.leave();
    if (status == in_doubt || (member.doubts.has_plus_zero() && job.doubts_plus_zero()))
      __atomic_store_n(&is_in_doubt, true, __ATOMIC_RELAXED);
    return status != failed;
  });
  return !has_run ? failed : is_in_doubt ? in_doubt : done;
}

}  // namespace safe::tuned
