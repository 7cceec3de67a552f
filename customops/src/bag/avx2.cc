// Pooling with AVX2, FMA and F16C. bag/loop.h explains the order of the includes.
#include "bag/cpu.h"

#ifdef ONNXOPT_AVX
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#include "bag/loop.h"

namespace onnxopt {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kLanes = 8;

  static Vector load(const float* items) { return _mm256_loadu_ps(items); }
  static Vector load(const Half* items) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(items)));
  }
  static void store(float* items, Vector vector) { _mm256_storeu_ps(items, vector); }
  static void store(Half* items, Vector vector) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(items),
                     _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
  }
  static Vector all(float item) { return _mm256_set1_ps(item); }
  static Vector all(Half item) { return _mm256_cvtph_ps(_mm_set1_epi16(short(item.bits))); }
  static Vector add(Vector a, Vector b) { return _mm256_add_ps(a, b); }
  static Vector divide(Vector a, Vector b) { return _mm256_div_ps(a, b); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  static Vector decode_bytes(const uint8_t* codes, Vector scale, Vector bias) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes));
    return multiply_add(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes)), scale, bias);
  }
  static Vector decode_nibbles(const uint8_t* codes, int64_t column, Vector scale, Vector bias) {
    const __m256i shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word_at<int>(codes + column / 2)),
                                              _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    const __m256i nibbles = _mm256_and_si256(shifted, _mm256_set1_epi32(15));
    return multiply_add(_mm256_cvtepi32_ps(nibbles), scale, bias);
  }
  // The instruction keeps its second operand if either is a NaN. A mask of ones is a NaN too.
  static Vector larger(Vector held, Vector next) {
    return _mm256_or_ps(_mm256_max_ps(next, held), _mm256_cmp_ps(next, next, _CMP_UNORD_Q));
  }
};

}  // namespace
}  // namespace onnxopt

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const onnxopt::CpuVariant onnxopt::kAvx2{"avx2", Avx2::kLanes, loop_for<Avx2>, &kPortable};
#endif
