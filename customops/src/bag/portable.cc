// Pooling in plain C++, in a form that compilers vectorize for the baseline instruction set.
#include "bag/loop.h"

namespace onnxopt {
namespace {

template <int kCount>
struct Plain {
  static constexpr int kLanes = kCount;
  struct Vector {
    float lanes[kLanes];
  };

  template <class Lane>
  static Vector each(Lane lane) {
    Vector vector;
    for (int i = 0; i < kLanes; ++i) vector.lanes[i] = lane(i);
    return vector;
  }
  template <class Item>
  static Vector load(const Item* items) {
    return each([&](int i) { return widen(items[i]); });
  }
  static void store(float* items, Vector vector) { std::memcpy(items, &vector, sizeof vector); }
  // Too long to be worth a copy in every loop.
  [[gnu::noinline]] static void store(Half* items, Vector vector) {
    for (int i = 0; i < kLanes; ++i) narrow(vector.lanes[i], items[i]);
  }
  template <class Item>
  static Vector all(Item item) {
    return each([value = widen(item)](int) { return value; });
  }
  static Vector add(Vector a, Vector b) {
    return each([&](int i) { return a.lanes[i] + b.lanes[i]; });
  }
  static Vector divide(Vector a, Vector b) {
    return each([&](int i) { return a.lanes[i] / b.lanes[i]; });
  }
  // Not std::fma, which takes a call where the CPU lacks it.
  static Vector multiply_add(Vector a, Vector b, Vector c) {
    return each([&](int i) { return a.lanes[i] * b.lanes[i] + c.lanes[i]; });
  }
  static Vector decode_bytes(const uint8_t* codes, Vector scale, Vector bias) {
    return multiply_add(each([&](int i) { return float(codes[i]); }), scale, bias);
  }
  static Vector decode_nibbles(const uint8_t* codes, int64_t column, Vector scale, Vector bias) {
    if constexpr (kLanes > 1) codes += column / 2, column = 0;  // which is even
    return multiply_add(each([&](int i) { return float(nibble(codes, column + i)); }), scale, bias);
  }
  static Vector larger(Vector held, Vector next) {
    return each([&](int i) { return onnxopt::larger(held.lanes[i], next.lanes[i]); });
  }
};

constexpr int kLanes = 4;
const CpuVariant kScalar{"scalar", 1, loop_for<Plain<1>, kLanes - 1>, nullptr};

}  // namespace

const CpuVariant kPortable{"portable", kLanes, loop_for<Plain<kLanes>>, &kScalar};

}  // namespace onnxopt
