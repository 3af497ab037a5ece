set(sources cancelling.cpp connecting.cpp main.cpp matching.cpp meter.cpp peers.cpp rig.cpp sets.cpp)
add_executable(ibx_bench_growth ${sources})
target_compile_options(ibx_bench_growth PRIVATE -iquote${CMAKE_CURRENT_SOURCE_DIR}/..)
# The harness passes on -O0, and slow loops here would hide the provider's growth.
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(ibx_bench_growth PRIVATE ibx_harness)
add_dependencies(ibx_bench_growth ibx ibx_on_sim)

if(NOT IBX_SANITIZE)
    add_test(NAME bench.growth COMMAND ${PROJECT_SOURCE_DIR}/bench/growth --build ${PROJECT_BINARY_DIR} --check)
    set_tests_properties(bench.growth PROPERTIES LABELS "native;parallel" TIMEOUT 900)
else()
    message(STATUS "bench.growth is left out: callgrind cannot run a sanitized program")
endif()
