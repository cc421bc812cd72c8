# Defines layerzoo::layerzoo, with CUDA kernels if LibTorch was built for CUDA.
cmake_minimum_required(VERSION 3.25)
project(layerzoo LANGUAGES CXX)

if(NOT TARGET torch)
  find_package(Torch 2.10 REQUIRED)
endif()

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH csrc)
set(ops neighbor_fill quadratic_loss)

# Shared, since a linker would drop the kernels' registrations from a static library.
add_library(layerzoo SHARED ops.cpp)
add_library(layerzoo::layerzoo ALIAS layerzoo)
target_include_directories(layerzoo PUBLIC include)
target_compile_features(layerzoo PRIVATE cxx_std_20)
target_link_libraries(layerzoo PUBLIC torch)

# The kernels of one device and their bindings, from the sources that Python builds.
function(layerzoo_add_device device extension)
  list(TRANSFORM ops REPLACE "(.+)" "${csrc}/\\1/bind.cpp" OUTPUT_VARIABLE bindings)
  list(TRANSFORM ops REPLACE "(.+)" "${csrc}/\\1/*.${extension}" OUTPUT_VARIABLE patterns)
  file(GLOB kernels CONFIGURE_DEPENDS ${patterns})
  list(REMOVE_ITEM kernels ${bindings})

  add_library(layerzoo_${device}_kernels OBJECT ${kernels})
  add_library(layerzoo_${device}_bindings OBJECT ${bindings})
  target_compile_definitions(layerzoo_${device}_bindings
                             PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_include_directories(layerzoo_${device}_bindings SYSTEM PRIVATE ${TORCH_INCLUDE_DIRS})
  # Index checks on a GPU are assertions, so they must survive a release build.
  target_compile_options(layerzoo_${device}_kernels PRIVATE -O3 -UNDEBUG)
  foreach(part layerzoo_${device}_kernels layerzoo_${device}_bindings)
    target_include_directories(${part} PRIVATE ${csrc})
    target_compile_features(${part} PRIVATE cxx_std_20)
    set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON
                                             CXX_VISIBILITY_PRESET hidden
                                             CUDA_VISIBILITY_PRESET hidden)
    target_sources(layerzoo PRIVATE $<TARGET_OBJECTS:${part}>)
  endforeach()
endfunction()

layerzoo_add_device(cpu cpp)
target_compile_options(layerzoo_cpu_kernels PRIVATE -ffp-contract=off -fno-strict-aliasing
                                                    -fno-trapping-math -fopenmp-simd)

# LibTorch's own CMake files choose the architectures: the GPU's, or TORCH_CUDA_ARCH_LIST.
if(TARGET torch_cuda)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  layerzoo_add_device(cuda cu)
  target_compile_definitions(layerzoo_cuda_bindings PRIVATE USE_CUDA)
  target_compile_features(layerzoo_cuda_kernels PRIVATE cuda_std_20)
  target_compile_options(layerzoo_cuda_kernels PRIVATE --expt-relaxed-constexpr)
  set_target_properties(layerzoo_cuda_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
  target_link_libraries(layerzoo PRIVATE CUDA::cudart)
endif()
