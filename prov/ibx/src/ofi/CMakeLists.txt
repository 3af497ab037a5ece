ibx_layer(ibx_ofi
    addresses.cpp atomics.cpp attributes.cpp auth_keys.cpp av.cpp av_set.cpp collectives.cpp
    connection.cpp counter.cpp cq.cpp domain.cpp endpoint.cpp
    eq.cpp error_data.cpp extension.cpp fabric.cpp gpu_options.cpp in_turn.cpp info.cpp messages.cpp mr.cpp
    nic.cpp object.cpp options.cpp passive_endpoint.cpp poll_set.cpp provider.cpp requests.cpp rma.cpp shared_context.cpp
    scalable_endpoint.cpp shared_transmit.cpp wait_set.cpp)
target_compile_definitions(ibx_ofi PRIVATE
    IBX_MAJOR_VERSION=${PROJECT_VERSION_MAJOR} IBX_MINOR_VERSION=${PROJECT_VERSION_MINOR})
# Discovery has no other user, and needs the verbs layer, which not every user of ibx_link has.
target_sources(ibx_ofi PRIVATE ../link/ports.cpp)
