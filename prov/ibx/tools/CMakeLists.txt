add_subdirectory(proxyd)
add_subdirectory(info)
