// The libfabric calls that post a modelled transfer, and its receive.
#pragma once

#include "cases/order_contract.h"

namespace ibx::test::order {

struct Arguments {
    fid_ep* ep;
    fi_addr_t peer;
    Remote region;
    uint8_t* source;
    uint8_t* result;
    // Goes into the tag and the remote CQ data.
    size_t index;
    void* context;
};

uint64_t tag_of(const Transfer& send, size_t index);

long post_transfer(const Transfer& transfer, const Arguments& arguments);

// The receive would take any send of the same stream.
long post_receive(fid_ep* ep, const Transfer& send, uint8_t* buffer, void* context);

} // namespace ibx::test::order
