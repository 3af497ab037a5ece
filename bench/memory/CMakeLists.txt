foreach(program ibx_bench_cache ibx_bench_cache_on_sim)
    add_executable(${program} cache.cpp)
    target_link_libraries(${program} PRIVATE ibx_verbs ibx_memory ibx_support ibx_runtime ibx_harness
        benchmark::benchmark)
endforeach()
target_link_libraries(ibx_bench_cache PRIVATE PkgConfig::VERBS)
target_link_libraries(ibx_bench_cache_on_sim PRIVATE ibx_sim)

add_executable(ibx_bench_footprint footprint.cpp)
target_link_libraries(ibx_bench_footprint PRIVATE ibx_harness)

# A sanitizer's own memory would be counted.
if(NOT IBX_SANITIZE)
    set(footprint $<TARGET_FILE:ibx_bench_footprint>)
    add_memory_test(footprint.shm shm native ${footprint} --gtest_filter=Footprint.*)
    add_memory_test(footprint.sim sim native ${footprint} --gtest_filter=Growth.*)
    add_memory_test(footprint.verbs verbs verbs
        ${PROJECT_SOURCE_DIR}/scripts/on-verbs ${footprint} --gtest_filter=Footprint.OfAFurtherPeer)
endif()
