add_subdirectory(proxyd)
