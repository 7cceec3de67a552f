// Pooling with NEON, which every AArch64 has.
#include "bag/cpu.h"

#ifdef ONNXOPT_NEON
#include <arm_neon.h>

#include "bag/loop.h"

namespace onnxopt {
namespace {

struct Neon {
  using Vector = float32x4_t;
  static constexpr int kLanes = 4;

  static Vector load(const float* items) { return vld1q_f32(items); }
  static Vector load(const Half* items) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&items->bits)));
  }
  static void store(float* items, Vector vector) { vst1q_f32(items, vector); }
  static void store(Half* items, Vector vector) {
    vst1_u16(&items->bits, vreinterpret_u16_f16(vcvt_f16_f32(vector)));
  }
  static Vector all(float item) { return vdupq_n_f32(item); }
  static Vector all(Half item) { return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(item.bits))); }
  static Vector add(Vector a, Vector b) { return vaddq_f32(a, b); }
  static Vector divide(Vector a, Vector b) { return vdivq_f32(a, b); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
  // Four codes of `kBits` each, from the low end of a word.
  template <int kBits>
  static Vector decode(uint32_t word, Vector scale, Vector bias) {
    const int32x4_t shifts = {0, -kBits, -2 * kBits, -3 * kBits};
    const uint32x4_t codes =
        vandq_u32(vshlq_u32(vdupq_n_u32(word), shifts), vdupq_n_u32((1 << kBits) - 1));
    return multiply_add(vcvtq_f32_u32(codes), scale, bias);
  }
  static Vector decode_bytes(const uint8_t* codes, Vector scale, Vector bias) {
    return decode<8>(word_at<uint32_t>(codes), scale, bias);
  }
  static Vector decode_nibbles(const uint8_t* codes, int64_t column, Vector scale, Vector bias) {
    return decode<4>(word_at<uint16_t>(codes + column / 2), scale, bias);
  }
  // Not vmaxq_f32, which would choose between +0.0 and -0.0 unlike the other variants.
  static Vector larger(Vector held, Vector next) {
    return vbslq_f32(vornq_u32(vcgtq_f32(next, held), vceqq_f32(next, next)), next, held);
  }
};

}  // namespace

const CpuVariant kNeon{"neon", Neon::kLanes, loop_for<Neon>, &kPortable};

}  // namespace onnxopt
#endif
