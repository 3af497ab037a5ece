add_subdirectory(harness)
add_subdirectory(cases)
add_subdirectory(upstream)
add_subdirectory(consumers)
