cmake_minimum_required(VERSION 3.21)
project(example LANGUAGES C)

find_package(moxie 0.1 REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE moxie::moxie)
