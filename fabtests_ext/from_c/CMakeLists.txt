add_executable(ibx_from_c endings.c)
target_include_directories(ibx_from_c PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(ibx_from_c PRIVATE ibx_public_header Threads::Threads)
add_dependencies(ibx_from_c ibx ibx_on_sim)

function(add_run_from_c name label settings)
    add_test(NAME from_c.${name} COMMAND ${ARGN})
    set_tests_properties(from_c.${name} PROPERTIES
        LABELS ${label} TIMEOUT 400 SKIP_RETURN_CODE 77 ENVIRONMENT "FI_PROVIDER=ibx;${settings}")
    # A cancelled thread leaves its frames poisoned, so AddressSanitizer has to keep locals off the real stack.
    set_tests_properties(from_c.${name} PROPERTIES
        ENVIRONMENT_MODIFICATION ASAN_OPTIONS=path_list_append:detect_stack_use_after_return=1)
endfunction()

set(program $<TARGET_FILE:ibx_from_c>)
set(provider FI_PROVIDER_PATH=${PROJECT_BINARY_DIR})
set(cancelling cancel-asleep cancel-pending cancel-serialised)
add_run_from_c(shm native "${provider};FI_IBX_LINK=shm" ${program} exit exit-unfinished ${cancelling})
add_run_from_c(shm.handler native "${provider};FI_IBX_LINK=shm" ${program} exit-in-handler)
add_run_from_c(shm.no_memory native "${provider};FI_IBX_LINK=shm" ${program} no-memory)
add_run_from_c(infiniband native "${provider}/sim;FI_IBX_LINK=verbs" ${program} ${cancelling})
add_run_from_c(proxy native "${provider}" ${PROJECT_SOURCE_DIR}/prov/ibx/tests/proxy/with-daemon
    $<TARGET_FILE:ibx_proxyd_on_sim> ${program} exit exit-unfinished ${cancelling})
add_run_from_c(verbs verbs "${provider};FI_IBX_LINK=verbs"
    ${PROJECT_SOURCE_DIR}/scripts/on-verbs ${program} exit exit-unfinished ${cancelling} no-memory)
