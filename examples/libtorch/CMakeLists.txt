cmake_minimum_required(VERSION 3.25)
project(layerzoo_example LANGUAGES CXX)

find_package(Torch REQUIRED)
add_subdirectory(../../csrc/libtorch layerzoo)

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_20)
target_link_libraries(train PRIVATE layerzoo::layerzoo)
