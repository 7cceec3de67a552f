// Pooling with AVX-512F. bag/loop.h explains the order of the includes.
#include "bag/cpu.h"

#ifdef ONNXOPT_AVX
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

#include "bag/loop.h"

namespace onnxopt {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  // The conversions without a mask make GCC 12 warn of its own header.
  static constexpr __mmask16 kEvery = 0xFFFF;

  static Vector load(const float* items) { return _mm512_loadu_ps(items); }
  static Vector load(const Half* items) {
    return _mm512_maskz_cvtph_ps(kEvery,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(items)));
  }
  static void store(float* items, Vector vector) { _mm512_storeu_ps(items, vector); }
  static void store(Half* items, Vector vector) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(items),
                        _mm512_maskz_cvtps_ph(kEvery, vector, _MM_FROUND_TO_NEAREST_INT));
  }
  static Vector all(float item) { return _mm512_set1_ps(item); }
  static Vector all(Half item) {
    return _mm512_maskz_cvtph_ps(kEvery, _mm256_set1_epi16(short(item.bits)));
  }
  static Vector add(Vector a, Vector b) { return _mm512_add_ps(a, b); }
  static Vector divide(Vector a, Vector b) { return _mm512_div_ps(a, b); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  static Vector decode_bytes(const uint8_t* codes, Vector scale, Vector bias) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
    const __m512i words = _mm512_maskz_cvtepu8_epi32(kEvery, bytes);
    return multiply_add(_mm512_maskz_cvtepi32_ps(kEvery, words), scale, bias);
  }
  // A row's 16 possible numbers fill one vector, in which a lane's lowest four bits look one up.
  static Vector decode_nibbles(const uint8_t* codes, int64_t column, Vector scale, Vector bias) {
    const Vector every_code = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i shifts =
        _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
    codes += column / 2;
    const __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(word_at<int>(codes)), 0xFF00,
                                                 word_at<int>(codes + sizeof(int)));
    return _mm512_maskz_permutexvar_ps(kEvery, _mm512_maskz_srlv_epi32(kEvery, words, shifts),
                                       multiply_add(every_code, scale, bias));
  }
  // The instruction keeps a NaN that is held, and the mask lets a new one in.
  static Vector larger(Vector held, Vector next) {
    return _mm512_mask_max_ps(next, _mm512_cmp_ps_mask(next, next, _CMP_ORD_Q), next, held);
  }
};

}  // namespace
}  // namespace onnxopt

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const onnxopt::CpuVariant onnxopt::kAvx512{"avx512", Avx512::kLanes, loop_for<Avx512>, &kAvx2};
#endif
