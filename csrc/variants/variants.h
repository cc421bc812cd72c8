// Kernels that are slow to compile, of which a first use builds only the dtype that it needs.
//
// A kernel's file defines `void name(const Job&, Runtime&)` with LZ_VARIANTS, from a template over
// the type that `job.dtype` names, and the library's bind.cpp lists it with LZ_BIND_VARIANTS. As
// they stand, these files make one whole library. layerzoo/native/variants.py can also compile the
// binding alone, with LZ_ON_DEMAND, and each kernel's file alone, with LZ_DTYPE.
#pragma once

#include "common/dtype.h"

#define LZ_VISIBLE __attribute__((visibility("default")))

#ifdef LZ_DTYPE
#define LZ_VARIANTS(name, implementation, Job, Runtime)                          \
  extern "C" LZ_VISIBLE void layerzoo_##name(const Job& job, Runtime& runtime) { \
    implementation<LZ_DTYPE>(job, runtime);                                      \
  }
#else
#define LZ_VARIANTS(name, implementation, Job, Runtime)                          \
  void name(const Job& job, Runtime& runtime) {                                  \
    dispatch(job.dtype, [&]<typename T>() { implementation<T>(job, runtime); }); \
  }
#endif

#ifdef LZ_ON_DEMAND
#include <atomic>
#include <stdexcept>
#include <string>

namespace layerzoo {

// Gives the variant's address, or null and the reason.
using VariantLoader = void* (*)(const char* name, int dtype, char* reason, size_t room);
static std::atomic<VariantLoader> variant_loader;

extern "C" LZ_VISIBLE void layerzoo_supply_variants(VariantLoader loader) {
  variant_loader = loader;
  variant_loader.notify_all();
}

static void* load_variant(const char* name, DType dtype) {
  variant_loader.wait(nullptr);  // another thread may call an op the moment it is registered
  std::string reason(1 << 16, '\0');
  void* address =
      variant_loader.load()(name, static_cast<int>(dtype), reason.data(), reason.size());
  if (!address) throw std::runtime_error(reason.c_str());
  return address;
}

}  // namespace layerzoo

#define LZ_BIND_VARIANTS(name, Job, Runtime)                                        \
  void name(const Job& job, Runtime& runtime) {                                     \
    static std::atomic<void*> loaded[static_cast<int>(DType::kFloat64) + 1];        \
    std::atomic<void*>& variant = loaded[static_cast<int>(job.dtype)];              \
    if (!variant) variant = load_variant(#name, job.dtype);                         \
    reinterpret_cast<void (*)(const Job&, Runtime&)>(variant.load())(job, runtime); \
  }
#else
#define LZ_BIND_VARIANTS(name, Job, Runtime)
#endif
