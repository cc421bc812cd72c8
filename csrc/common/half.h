// float16 and bfloat16 for host code: storage types that convert to and from float.
#pragma once

#include <bit>
#include <cstdint>

namespace layerzoo {

class BFloat16 {
 public:
  BFloat16() = default;
  BFloat16(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (word + 0x7fff + ((word >> 16) & 1)) >> 16;
    bits_ = value == value ? nearest_even : 0x7fc0;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

class Half {
 public:
  Half() = default;
  Half(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
    uint32_t bits;
    if (magnitude > 0x7f800000) {
      bits = 0x7e00;
    } else if (magnitude >= 0x47800000) {  // 2^16 and more
      bits = 0x7c00;
    } else if (magnitude < 0x38800000) {  // under 2^-14: adding 0.5 rounds to a multiple of 2^-24
      bits = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    } else {
      bits = (magnitude - (kBiasGap << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    }
    bits_ = ((word >> 16) & 0x8000) | bits;
  }
  operator float() const {
    const uint32_t magnitude = bits_ & 0x7fff;
    uint32_t word = (magnitude << 13) + (kBiasGap << 23);
    if (magnitude >= 0x7c00) word |= 0x7f800000;
    if (magnitude < 0x400) word = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return std::bit_cast<float>(word | (uint32_t{bits_} & 0x8000) << 16);
  }

 private:
  static constexpr uint32_t kBiasGap = 127 - 15;
  uint16_t bits_;
};

}  // namespace layerzoo
