# Both skip loudly unless IBX_FABTESTS names a fabtests installation when the tests run.
add_test(NAME upstream_fabtests_shm COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run --link shm)
add_test(NAME upstream_fabtests_verbs
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/on-verbs ${CMAKE_CURRENT_SOURCE_DIR}/run --link verbs)
set_tests_properties(upstream_fabtests_shm upstream_fabtests_verbs PROPERTIES
    ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};GUEST_TIMEOUT=1800"
    SKIP_RETURN_CODE 77 TIMEOUT 1900 RUN_SERIAL ON)
set_tests_properties(upstream_fabtests_verbs PROPERTIES LABELS verbs)
