#include "cases/order_calls.h"

namespace ibx::test::order {
namespace {

constexpr uint64_t kIndexBits = 0xffff'ffff;

std::vector<iovec> split(uint8_t* start, size_t size, size_t pieces) {
    std::vector<iovec> parts(pieces);
    for (size_t i = 0; i < pieces; ++i)
        parts[i] = {start + size * i / pieces, size * (i + 1) / pieces - size * i / pieces};
    return parts;
}

long post_send(const Transfer& send, const Arguments& arguments) {
    const auto& [ep, peer, region, source, result, data, context] = arguments;
    const uint64_t tag = tag_of(send, data);
    const bool tagged = send.stream != 0;
    const size_t size = send.size;
    if (send.call == Call::with_flags) {
        const std::vector<iovec> parts = split(source, size, send.pieces);
        const fi_msg plain{parts.data(), nullptr, parts.size(), peer, context, data};
        const fi_msg_tagged with_tag{parts.data(), nullptr, parts.size(), peer, tag, 0, context, data};
        return tagged ? fi_tsendmsg(ep, &with_tag, send.flags) : fi_sendmsg(ep, &plain, send.flags);
    }
    if (send.has(FI_INJECT | FI_REMOTE_CQ_DATA))
        return tagged ? fi_tinjectdata(ep, source, size, data, peer, tag)
                      : fi_injectdata(ep, source, size, data, peer);
    if (send.has(FI_INJECT))
        return tagged ? fi_tinject(ep, source, size, peer, tag) : fi_inject(ep, source, size, peer);
    if (send.has(FI_REMOTE_CQ_DATA))
        return tagged ? fi_tsenddata(ep, source, size, nullptr, data, peer, tag, context)
                      : fi_senddata(ep, source, size, nullptr, data, peer, context);
    return tagged ? fi_tsend(ep, source, size, nullptr, peer, tag, context)
                  : fi_send(ep, source, size, nullptr, peer, context);
}

long post_rma(const Transfer& rma, const Arguments& arguments) {
    const auto& [ep, peer, region, source, result, data, context] = arguments;
    const auto [address, key] = region + rma.offset;
    const size_t size = rma.size;
    if (rma.call == Call::with_flags) {
        const std::vector<iovec> parts = split(rma.reads() ? result : source, size, rma.pieces);
        const fi_rma_iov whole{address, size, key};
        const fi_rma_iov thirds[] = {{address, size / 3, key}, {address + size / 3, size - size / 3, key}};
        const bool cut = rma.pieces > 2;
        const fi_msg_rma message{parts.data(),          nullptr,       parts.size(), peer,
                                 cut ? thirds : &whole, cut ? 2U : 1U, context,      data};
        return rma.reads() ? fi_readmsg(ep, &message, rma.flags) : fi_writemsg(ep, &message, rma.flags);
    }
    if (rma.reads()) return fi_read(ep, result, size, nullptr, peer, address, key, context);
    if (rma.has(FI_INJECT | FI_REMOTE_CQ_DATA))
        return fi_inject_writedata(ep, source, size, data, peer, address, key);
    if (rma.has(FI_INJECT)) return fi_inject_write(ep, source, size, peer, address, key);
    if (rma.has(FI_REMOTE_CQ_DATA))
        return fi_writedata(ep, source, size, nullptr, data, peer, address, key, context);
    return fi_write(ep, source, size, nullptr, peer, address, key, context);
}

long post_atomic(const Transfer& atomic, const Arguments& arguments) {
    const auto& [ep, peer, region, source, result, data, context] = arguments;
    const auto [address, key] = region + atomic.offset;
    const size_t count = atomic.size / sizeof(uint64_t);
    const fi_op op = atomic.operation;
    auto* const compared = const_cast<uint8_t*>(atomic.comparands.data());
    if (atomic.call == Call::with_flags) {
        const fi_ioc operands{source, count};
        const fi_ioc comparands{compared, count};
        fi_ioc results{result, count};
        const fi_rma_ioc target{address, count, key};
        const fi_msg_atomic message{&operands, nullptr, 1, peer, &target, 1, FI_UINT64, op, context, data};
        if (atomic.kind == Kind::update) return fi_atomicmsg(ep, &message, atomic.flags);
        if (atomic.kind == Kind::fetch)
            return fi_fetch_atomicmsg(ep, &message, &results, nullptr, 1, atomic.flags);
        return fi_compare_atomicmsg(ep, &message, &comparands, nullptr, 1, &results, nullptr, 1,
                                    atomic.flags);
    }
    if (atomic.has(FI_INJECT)) return fi_inject_atomic(ep, source, count, peer, address, key, FI_UINT64, op);
    if (atomic.kind == Kind::update)
        return fi_atomic(ep, source, count, nullptr, peer, address, key, FI_UINT64, op, context);
    if (atomic.kind == Kind::fetch)
        return fi_fetch_atomic(ep, source, count, nullptr, result, nullptr, peer, address, key, FI_UINT64, op,
                               context);
    return fi_compare_atomic(ep, source, count, nullptr, compared, nullptr, result, nullptr, peer, address,
                             key, FI_UINT64, op, context);
}

} // namespace

uint64_t tag_of(const Transfer& send, size_t index) { return send.stream << 32 | index; }

long post_transfer(const Transfer& transfer, const Arguments& arguments) {
    if (transfer.kind == Kind::send) return post_send(transfer, arguments);
    return transfer.is_rma() ? post_rma(transfer, arguments) : post_atomic(transfer, arguments);
}

long post_receive(fid_ep* ep, const Transfer& send, uint8_t* buffer, void* context) {
    const std::vector<iovec> parts = split(buffer, send.size, send.pieces > 2 ? 2 : 1);
    if (send.stream == 0) return fi_recvv(ep, parts.data(), nullptr, parts.size(), FI_ADDR_UNSPEC, context);
    return fi_trecvv(ep, parts.data(), nullptr, parts.size(), FI_ADDR_UNSPEC, tag_of(send, 0), kIndexBits,
                     context);
}

} // namespace ibx::test::order
