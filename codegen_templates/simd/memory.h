// Loads and stores between tensors and registers. None touches a byte past `count` elements.
#pragma once

#include "simd/casts.h"

namespace safe {

// The scalar that carries T's bits.
template <class T>
auto raw_of(T value) {
  if constexpr (std::is_class_v<T>) return value.bits;
  else return value;
}
template <class T>
using Raw = decltype(raw_of(T{}));
template <class T, int L>
using Widened = Vec<std::conditional_t<sizeof(T) < 4, int32_t, T>, L>;

template <class T, class V>
SAFE_INLINE Vec<Held<T>, lanes_of<V>> decode(V raw) {
  constexpr int L = lanes_of<V>;
  if constexpr (std::is_same_v<T, Bool>) return raw > 0;
  else if constexpr (std::is_same_v<T, BFloat16>) return (Vec<float, L>)((Words<V>)raw << 16);
  else if constexpr (std::is_same_v<T, Half>) return from_half_bits((Words<V>)raw);
  else if constexpr (std::is_same_v<T, WholeFloat>) return __builtin_convertvector(raw, Vec<float, L>);
  else return raw;
}

template <class T, class V>
SAFE_INLINE Widened<T, lanes_of<V>> encode(V value) {
  using Result = Widened<T, lanes_of<V>>;
  if constexpr (std::is_same_v<T, Bool>) return (Result)((Words<V>)value >> 31);
  else if constexpr (std::is_same_v<T, BFloat16>) return (Result)((Words<V>)value >> 16);
  else if constexpr (std::is_same_v<T, Half>) return (Result)half_bits(value);
  else return value;
}

// Asks for the line that lies one block further on. A prefetch never faults.
template <class T>
SAFE_INLINE T* fetching_ahead(T* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 4096));
  return address;
}

template <class T>
SAFE_INLINE Raw<T> raw_at(const T* from) {
  return read_vector<Raw<T>>(from);
}

template <int L, class T>
SAFE_INLINE Vec<Held<T>, L> load(const T* from, Full<L>) {
  using V = Widened<T, L>;
#ifdef SAFE_AVX2
  if constexpr (sizeof(T) < 4 && is_register<V>) {
    const auto& bytes = *reinterpret_cast<const char (*)[L * sizeof(T)]>(from);
    V wide;
    if constexpr (std::is_same_v<T, Half>) {
      asm("vcvtph2ps %1, %0" : "=v"(wide) : "m"(bytes));
      return (Vec<float, L>)wide;
    }
#ifdef SAFE_AVX512
    if constexpr (std::is_same_v<T, BFloat16> && L == 16) {  // one shuffle, and no shift
      const auto words = read_vector<Vec<uint16_t, L>>(from);
      asm("vpermw %g2, %1, %0%{%3%}%{z%}" : "=v"(wide) : "v"(iota<V>() << 16), "v"(words), "Yk"(0xaaaaaaaau));
      return (Vec<float, L>)wide;
    }
#endif
    if constexpr (std::is_same_v<Raw<T>, int8_t>) asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(bytes));
    else if constexpr (std::is_same_v<T, int16_t>) asm("vpmovsxwd %1, %0" : "=v"(wide) : "m"(bytes));
    else if constexpr (sizeof(T) == 1) asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(bytes));
    else asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(bytes));
    return decode<T>(wide);
  }
#endif
  return decode<T>(__builtin_convertvector(read_vector<Vec<Raw<T>, L>>(from), V));
}

#ifdef SAFE_AVX512
// The smallest register that holds N bytes.
template <int N>
using BytesRegister = std::enable_if_t<N <= 64, Vec<char, (N > 32 ? 64 : N > 16 ? 32 : 16)>>;

SAFE_INLINE uint64_t lowest_bits(int count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << greater_of(count, 0)) - 1;
}

// Of a `Whole`, only the first `bytes` are read or written. Those that are not read are zero.
template <class Whole>
SAFE_INLINE Whole read_first(const void* from, int bytes) {
  BytesRegister<sizeof(Whole)> value;
  asm("vmovdqu8 %1, %0%{%2%}%{z%}"
      : "=v"(value)
      : "m"(*static_cast<const char (*)[sizeof value]>(from)), "Yk"(lowest_bits(bytes)));
  return read_vector<Whole>(&value);
}

// One bit for each byte of every `step`-th element, among `count` from `first` on.
template <class T>
constexpr uint64_t bytes_of_every(int step, int first, int count) {
  uint64_t bits = 0;
  for (int byte = 0; byte < count * int(sizeof(T)); ++byte) {
    bits |= uint64_t((first + byte / sizeof(T)) % step == 0) << byte;
  }
  return bits;
}

template <class Whole>
SAFE_INLINE void write_where(void* to, const Whole& whole, uint64_t bytes) {
  BytesRegister<sizeof(Whole)> value{};
  __builtin_memcpy(&value, &whole, sizeof whole);
  asm("vmovdqu8 %1, %0%{%2%}"
      : "+m"(*static_cast<char (*)[sizeof value]>(to))
      : "v"(value), "Yk"(bytes));
}

template <class Whole>
SAFE_INLINE void write_first(void* to, const Whole& whole, int bytes) {
  write_where(to, whole, lowest_bits(bytes));
}
#else
// Copies 1 to 64 bytes without a call into libc.
__attribute__((noinline)) inline void copy_short(void* to, const void* from, int bytes) {
  auto* target = static_cast<char*>(to);
  auto* source = static_cast<const char*>(from);
  const auto both_ends = [&](auto piece) SAFE_LAMBDA {
    __builtin_memcpy(target, source, piece);
    __builtin_memcpy(target + bytes - piece, source + bytes - piece, piece);
  };
  if (bytes >= 32) both_ends(Full<32>{});
  else if (bytes >= 16) both_ends(Full<16>{});
  else if (bytes >= 8) both_ends(Full<8>{});
  else if (bytes >= 4) both_ends(Full<4>{});
  else if (bytes >= 2) both_ends(Full<2>{});
  else both_ends(Full<1>{});
}

template <class Whole>
SAFE_INLINE Whole read_first(const void* from, int bytes) {
  Whole whole{};
  copy_short(&whole, from, bytes);
  return whole;
}

template <class Whole>
SAFE_INLINE void write_first(void* to, const Whole& whole, int bytes) {
  copy_short(to, &whole, bytes);
}
#endif

template <int L, class T>
SAFE_INLINE Vec<Held<T>, L> load(const T* from, int count) {
#ifdef SAFE_AVX2
  using V = Vec<Held<T>, L>;
  if constexpr (sizeof(T) >= 4 && (sizeof(V) == 16 || sizeof(V) == 32)) {
    using Pieces = Vec<int32_t, sizeof(V) / 4>;
    const Pieces wanted = iota<Pieces>() < count * int(sizeof(T) / 4);
    V value;
    asm("vmaskmovps %2, %1, %0"
        : "=x"(value)
        : "x"(wanted), "m"(*reinterpret_cast<const char (*)[sizeof(V)]>(from)));
    return value;
  }
#endif
  const auto padded = read_first<Vec<Raw<T>, L>>(from, count * sizeof(T));
  return load<L>(reinterpret_cast<const T*>(&padded), Full<L>{});
}

// One element in every lane.
template <int L, class T>
SAFE_INLINE Vec<Held<T>, L> broadcast(const T* from) {
  return decode<T>(splat<L>(static_cast<Lane<Widened<T, L>>>(raw_at(from))));
}

// Lane i reads `from[offset(i)]` if `wanted(i)`, and is zero otherwise.
template <int L, class T, class Offset, class Wanted, class Count>
SAFE_INLINE Vec<Held<T>, L> gather(const T* from, Offset offset, Wanted wanted, Count count) {
  const auto lane = [&](int i) SAFE_LAMBDA { return wanted(i) ? raw_at(from + offset(i)) : 0; };
  return decode<T>(from_lanes<Widened<T, L>>(lane, count));
}

template <int L, class T, class Offset, class Count>
SAFE_INLINE Vec<Held<T>, L> gather(const T* from, Offset offset, Count count) {
  return gather<L>(from, offset, [](int) SAFE_LAMBDA { return true; }, count);
}

// Every second, third or fourth element, or the elements backwards: whole vectors and shuffles.
template <int Step, int L, class T, class Count>
SAFE_INLINE Vec<Held<T>, L> load_every(const T* from, Count count) {
  using V = Vec<Held<T>, L>;
  if constexpr (!is_full<Count>) {
    return gather<L>(from, [](int i) SAFE_LAMBDA { return i * Step; }, count);
  } else if constexpr (Step == -1) {
    const V forwards = load<L>(from - (L - 1), count);
    return from_lanes<V>([&](int i) SAFE_LAMBDA { return forwards[L - 1 - i]; });
  } else {
    constexpr int last = (L - 1) * Step;  // nothing past this element is read
    const auto piece = [&](auto number) SAFE_LAMBDA {
      constexpr int start = lesser(number * L, last + 1 - L);
      const V loaded = load<L>(from + start, count);
      return from_lanes<V>([&](int i) SAFE_LAMBDA { return loaded[(i * Step - start) & (L - 1)]; });
    };
    const Bits<V> places = iota<Bits<V>>() * Step;
    V result = places < L ? piece(Full<0>{}) : piece(Full<1>{});
    if constexpr (Step > 2) result = places < 2 * L ? result : piece(Full<2>{});
    if constexpr (Step > 3) result = places < 3 * L ? result : piece(Full<3>{});
    return result;
  }
}

// Lane i reads `from[(first + i) % Period]` if it Cycles, and else `from[(first + i) / Period]`.
template <int Period, bool Cycles, int L, class T, class Count>
SAFE_INLINE Vec<Held<T>, L> load_periodic(const T* from, uint64_t first, Count count) {
  constexpr auto place = [](uint64_t i) { return Cycles ? i % Period : i / Period; };
#ifdef SAFE_AVX2
  using V = Vec<Held<T>, L>;
  if constexpr (is_full<Count> && sizeof(Held<T>) == 4 && is_register<V> && L >= 8 && Period <= L) {
    struct Places {
      int32_t at[L + Period] = {};
      constexpr Places() {
        for (int i = 0; i < L + Period; ++i) at[i] = Cycles ? i % Period : i / Period;
      }
    };
    static constexpr Places places;
    const int phase = first % Period;
    V value = Cycles ? load<L>(from, Period) : load<L>(from + first / Period, places.at[phase + L - 1] + 1);
    asm("vpermps %0, %1, %0" : "+v"(value) : "v"(read_vector<Bits<V>>(places.at + phase)));
    return value;
  }
#endif
  return gather<L>(from, [&](int i) SAFE_LAMBDA { return place(first + i); }, count);
}

template <class T, class V, int L>
SAFE_INLINE void store(T* to, V value, Full<L>) {
#ifdef SAFE_AVX2
  if constexpr (std::is_same_v<T, Half> && is_register<V>) {
    const auto packed = pack_halves(value);
    __builtin_memcpy(to, &packed, L * sizeof(T));
    return;
  } else if constexpr (sizeof(T) < 4 && is_register<V> && register_bytes == 32) {
    // AVX2 narrows only by saturating packs, so every lane must be in the pack's range.
    using Piece = Vec<int32_t, 4>;
    auto wide = encode<T>(value);
    if constexpr (std::is_signed_v<T>) wide &= (1 << 8 * sizeof(T)) - 1;
    Piece packed;
    if constexpr (L == 8) {
      asm("vextracti128 $1, %1, %0" : "=x"(packed) : "x"(wide));
      asm("vpackusdw %0, %x1, %0" : "+x"(packed) : "x"(wide));
    } else {
      asm("vpackusdw %1, %1, %0" : "=x"(packed) : "x"(wide));
    }
    if constexpr (sizeof(T) == 1) asm("vpackuswb %0, %0, %0" : "+x"(packed));
    __builtin_memcpy(to, &packed, L * sizeof(T));
    return;
  }
#endif
#ifdef SAFE_AVX512
  if constexpr (sizeof(T) < 4 && is_register<V>) {
    // Left to itself, GCC 12 narrows to bytes one lane at a time.
    BytesRegister<L * sizeof(T)> packed;
    if constexpr (std::is_same_v<T, BFloat16> && L == 16) {
      asm("vpermw %2, %1, %g0" : "=v"(packed) : "v"(2 * iota<Vec<uint16_t, 2 * L>>() + 1), "v"(value));
    } else if constexpr (sizeof(T) == 1) {
      asm("vpmovdb %1, %0" : "=v"(packed) : "v"(encode<T>(value)));
    } else {
      asm("vpmovdw %1, %0" : "=v"(packed) : "v"(encode<T>(value)));
    }
    __builtin_memcpy(to, &packed, L * sizeof(T));
    return;
  }
#endif
  write_vector(to, __builtin_convertvector(encode<T>(value), Vec<Raw<T>, L>));
}

template <class T, class V>
SAFE_INLINE void store(T* to, V value, int count) {
  Vec<Raw<T>, lanes_of<V>> padded;
  store(reinterpret_cast<T*>(&padded), value, Full<lanes_of<V>>{});
  write_first(to, padded, count * sizeof(T));
}

// Lane i goes to `to[offset(i)]`.
template <class T, class Offset, class V, class Count>
SAFE_INLINE void scatter(T* to, Offset offset, V value, Count count) {
  T stored[lanes_of<V>];
  store(stored, value, Full<lanes_of<V>>{});
  for (int i = 0; i < count; ++i) to[offset(i)] = stored[i];
}

// To every second, third or fourth element: shuffles, and stores that pass over the others.
template <int Step, class T, class V, class Count>
SAFE_INLINE void store_every(T* to, V value, Count count) {
#ifdef SAFE_AVX512
  if constexpr (is_full<Count> && is_register<V>) {
    constexpr int L = lanes_of<V>;
    const auto piece = [&](auto number) SAFE_LAMBDA {
      const V spread = from_lanes<V>([&](int i) SAFE_LAMBDA { return value[(number * L + i) / Step]; });
      Vec<Raw<T>, L> stored;
      store(reinterpret_cast<T*>(&stored), spread, count);
      constexpr uint64_t bytes = bytes_of_every<T>(Step, decltype(number)::value * L, L);
      write_where(to + number * L, stored, bytes);
    };
    piece(Full<0>{}), piece(Full<1>{});
    if constexpr (Step > 2) piece(Full<2>{});
    if constexpr (Step > 3) piece(Full<3>{});
    return;
  }
#endif
  scatter(to, [](int i) SAFE_LAMBDA { return i * Step; }, value, count);
}

// For a loop whose every lane is one byte.
template <class T, class V>
SAFE_INLINE V decode_bytes(V raw) {
  if constexpr (std::is_same_v<T, Bool>) return not_equal(raw, V{});
  else return raw;
}

template <int L, class T, class Count>
SAFE_INLINE Vec<uint8_t, L> load_bytes(const T* from, Count count) {
  if constexpr (is_full<Count>) return decode_bytes<T>(read_vector<Vec<uint8_t, L>>(from));
  else return decode_bytes<T>(read_first<Vec<uint8_t, L>>(from, count));
}

template <int L, class T>
SAFE_INLINE Vec<uint8_t, L> broadcast_bytes(const T* from) {
  return decode_bytes<T>(splat<L>(raw_at(from)));
}

template <class T, class V, class Count>
SAFE_INLINE void store_bytes(T* to, V bytes, Count count) {
  if constexpr (std::is_same_v<T, Bool>) bytes &= 1;
  if constexpr (is_full<Count>) write_vector(to, bytes);
  else write_first(to, bytes, count);
}

// Room for one value of a block between two stages. Whole vectors may be read and written at
// any element, so the end is padded. N is 0 when the size is large or known only at run time.
template <class T, int64_t N>
struct Scratch {
  alignas(64) T data[N + 16];
  explicit Scratch(int64_t) {}
  explicit operator bool() const { return true; }
};

template <class T>
struct Scratch<T, 0> {
  void* const block;
  T* const data;
  explicit Scratch(int64_t size)
      : block(__builtin_malloc((size + 16) * sizeof(T) + 64)),
        data(reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block) + 63) & ~uintptr_t{63})) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { __builtin_free(block); }
  explicit operator bool() const { return block != nullptr; }
};

}  // namespace safe
