// The widest vectors of the instruction set that the CPU library is built for.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace layerzoo::spatial {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};

template <typename T>
using Vector = typename VectorOf<T>::Type;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T>
Vector<T>& vector_at(T* aligned) {
  return *reinterpret_cast<Vector<T>*>(aligned);
}

template <typename T>
Vector<T> vector_at(const T* aligned) {
  return *reinterpret_cast<const Vector<T>*>(aligned);
}

template <typename T>
Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

template <typename V>
V lesser(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
V greater(V a, V b) {
  return a > b ? a : b;
}

// Bit i says whether values[i] <= bound.
template <typename T>
uint32_t lanes_at_most(Vector<T> values, T bound) {
  if constexpr (sizeof(T) == 4) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(values, broadcast(bound), _CMP_LE_OQ);
#elif defined(__AVX2__)
    return _mm256_movemask_ps(_mm256_cmp_ps(values, broadcast(bound), _CMP_LE_OQ));
#elif defined(__SSE2__)
    return _mm_movemask_ps(_mm_cmple_ps(values, broadcast(bound)));
#endif
  }
  uint32_t lanes = 0;
  for (int i = 0; i < kLanes<T>; ++i) lanes |= uint32_t{values[i] <= bound} << i;
  return lanes;
}

// `values` moved up a lane, with the last lane of `before` coming in.
inline Vector<double> shift_in(Vector<double> before, Vector<double> values) {
  constexpr int kLast = kLanes<double> - 1;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(before, values, (kLast + kLane)...);
#else
    return __builtin_shuffle(before, values, Vector<int64_t>{(kLast + kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes<double>>{});
}

}  // namespace layerzoo::spatial
