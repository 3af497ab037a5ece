add_executable(deny_call deny_call.cpp)
target_link_libraries(deny_call PRIVATE ibx_harness)
add_executable(wrong_tag wrong_tag.cpp)
target_link_libraries(wrong_tag PRIVATE ibx_harness)

set(programs $<TARGET_FILE:ibx_info> $<TARGET_FILE:deny_call> $<TARGET_FILE:wrong_tag>)
set(script ${CMAKE_CURRENT_SOURCE_DIR}/test_info.py)
list(JOIN programs " " program_words)
add_test(NAME info COMMAND ${script} ${programs} Anywhere)
add_test(NAME info.guest COMMAND ${PROJECT_SOURCE_DIR}/scripts/guest "${script} ${program_words} InGuest")
add_test(NAME info.man_page COMMAND ${PROJECT_SOURCE_DIR}/scripts/update-man --check $<TARGET_FILE:ibx_info>)
set_tests_properties(info PROPERTIES
    LABELS native ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};FI_IBX_LINK=shm" TIMEOUT 400)
set_tests_properties(info.guest PROPERTIES
    LABELS verbs ENVIRONMENT FI_PROVIDER_PATH=${PROJECT_BINARY_DIR} TIMEOUT 400)
add_test(NAME info.gpus COMMAND ${script} $<TARGET_FILE:ibx_info_on_sim> $<TARGET_FILE:deny_call> $<TARGET_FILE:wrong_tag>
    OnSimulatedGpus)
set_tests_properties(info.gpus PROPERTIES LABELS native TIMEOUT 400
    ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR}/sim;LD_LIBRARY_PATH=$<TARGET_FILE_DIR:ibx_sim_cuda>")
if(NOT IBX_SANITIZE)
    add_test(NAME info.mlx5 COMMAND ${script} ${programs} OnMlx5Model)
    set_tests_properties(info.mlx5 PROPERTIES LABELS native TIMEOUT 400
        ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};LD_PRELOAD=$<TARGET_FILE:mlx5_model>")
endif()
set_tests_properties(info.man_page PROPERTIES LABELS native TIMEOUT 60)
