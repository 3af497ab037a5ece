add_subdirectory(harness)
add_subdirectory(upstream)
add_subdirectory(consumers)
