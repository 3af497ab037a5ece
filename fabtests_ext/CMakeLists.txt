add_subdirectory(harness)
add_subdirectory(upstream)
