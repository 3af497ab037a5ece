add_executable(ibx_bench_threads rate.cpp)
# The harness passes on -O0.
set_source_files_properties(rate.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(ibx_bench_threads PRIVATE ibx_harness)
add_dependencies(ibx_bench_threads ibx)
