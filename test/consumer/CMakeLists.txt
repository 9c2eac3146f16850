# An application outside myop. Configure it with
#   cmake -B build -DCMAKE_PREFIX_PATH="$(python -c 'import myop; print(myop.cmake_prefix_path())')"
cmake_minimum_required(VERSION 3.24)
project(myop_consumer LANGUAGES CXX)

find_package(myop 0.1 REQUIRED)

add_executable(call_operator call_operator.cpp)
target_link_libraries(call_operator PRIVATE myop::myop)

add_executable(load_only load_only.cpp)
target_link_libraries(load_only PRIVATE myop::myop)
