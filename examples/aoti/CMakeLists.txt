cmake_minimum_required(VERSION 3.25)
project(layerzoo_predict LANGUAGES CXX)

find_package(Torch 2.10 REQUIRED)

add_executable(predict predict.cpp)
target_compile_features(predict PRIVATE cxx_std_20)
target_include_directories(predict PRIVATE ../../csrc/libtorch/include)
target_link_libraries(predict PRIVATE torch ${CMAKE_DL_LIBS})
