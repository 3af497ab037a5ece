# The runner compiles its programs with each consumer's own compiler, and boots its own guests.
function(add_consumer_test name labels)
    add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.py --build ${PROJECT_BINARY_DIR} ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS "${labels}" SKIP_RETURN_CODE 77 TIMEOUT 900 PROCESSORS 2
                                            RESOURCE_LOCK consumers ENVIRONMENT PYTHONDONTWRITEBYTECODE=1)
endfunction()

# An MPI that was built without a sanitizer cannot load a provider that was built with one.
if(NOT IBX_SANITIZE)
    add_consumer_test(openmpi_on_shm "mpi" openmpi4 hpcc mpi4py)
    add_consumer_test(mpich_on_shm "mpi" --install mpich)
    add_consumer_test(openmpi_on_verbs "mpi;verbs" --on verbs openmpi4)
    add_consumer_test(mpich_on_verbs "mpi;verbs" --on verbs --install mpich)
    add_consumer_test(openmpi_on_two_guests "mpi;verbs" --on two-guests --only point-to-point openmpi4)
endif()
