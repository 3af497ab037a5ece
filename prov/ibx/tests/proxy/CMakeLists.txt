# Only the daemon needs an adapter, so on the simulated one it serves real processes of the shipped provider.
add_executable(ibx_proxyd_on_sim ../../tools/proxyd/main.cpp)
target_link_libraries(ibx_proxyd_on_sim PRIVATE
    ibx_daemon ibx_proxy ibx_shm ibx_verbs ibx_memory ibx_support ibx_runtime ibx_sim)
