ibx_layer(ibx_protocol
    address_table.cpp answering.cpp atomic_ops.cpp atomics.cpp background.cpp buffer.cpp bulk.cpp cancel.cpp
    closing.cpp collective.cpp completion_queue.cpp connections.cpp directory.cpp dispatch.cpp endpoint.cpp
    engine.cpp event_queue.cpp frame.cpp gate.cpp hello.cpp inspect.cpp loss.cpp outbox.cpp parting.cpp
    posted_receives.cpp receive.cpp regions.cpp report.cpp rma.cpp send.cpp shared_receives.cpp state_socket.cpp
    tally.cpp unexpected.cpp unexpected_messages.cpp wakeup.cpp)
