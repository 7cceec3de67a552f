// Arithmetic on single items, for code that has no vector instructions to do it.
#pragma once

#include <cmath>
#include <cstring>

#include "common/call.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace onnxopt {

struct Half {
  uint16_t bits;
};

template <class To, class From>
ONNXOPT_SHARED To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// At any alignment.
template <class Word>
ONNXOPT_SHARED Word word_at(const uint8_t* bytes) {
  Word word;
  memcpy(&word, bytes, sizeof word);
  return word;
}

ONNXOPT_SHARED float widen(float item) { return item; }

// No float here is subnormal, so it also holds where the CPU is set to flush those to zero.
ONNXOPT_SHARED float widen(Half item) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(item.bits));
#else
  constexpr uint32_t kRebias = (127 - 15) << 23;  // twice that takes the top exponent to the top
  const int32_t size = item.bits & 0x7FFF;
  // Masks in place of branches, so that compilers vectorize it.
  const uint32_t is_small = -uint32_t(size < 0x400), is_top = -uint32_t(size >= 0x7C00);
  const uint32_t small = same_bits<uint32_t>(float(size) * 0x1p-24f);
  const uint32_t large = (uint32_t(size) << 13) + kRebias + (kRebias & is_top);
  return same_bits<float>((small & is_small) | (large & ~is_small) |
                          uint32_t(item.bits & 0x8000) << 16);
#endif
}

ONNXOPT_SHARED void narrow(float value, float& item) { item = value; }

// To the nearest, with ties to even.
ONNXOPT_SHARED void narrow(float value, Half& item) {
#ifdef __CUDA_ARCH__
  item.bits = __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t bits = same_bits<uint32_t>(value), size = bits & 0x7FFFFFFF;
  uint32_t rounded;
  if (size >= (127 + 16) << 23) {
    rounded = size > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (size < (127 - 14) << 23) {  // floats next to 0.5 are as far apart as subnormal halves
    rounded = same_bits<uint32_t>(same_bits<float>(size) + 0.5f) - same_bits<uint32_t>(0.5f);
  } else {
    rounded = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  }
  item.bits = uint16_t(rounded | (bits >> 16 & 0x8000));
#endif
}

// A float16 at any alignment, such as the scale or the bias of a row of codes.
ONNXOPT_SHARED Half half_at(const uint8_t* bytes) { return {uint16_t(bytes[0] | bytes[1] << 8)}; }

// Of two codes in a byte, the first is in the low half.
ONNXOPT_SHARED int nibble(const uint8_t* codes, int64_t column) {
  return codes[column >> 1] >> (column & 1) * 4 & 15;
}

// A NaN in either wins. Of +0.0 and -0.0, the one that is held stays.
ONNXOPT_SHARED float larger(float held, float next) {
  const bool takes = (next > held) | (next != next);  // no branch, so that compilers vectorize it
  return takes ? next : held;
}

}  // namespace onnxopt
