// An endpoint's ops tables for a domain that is not FI_THREAD_DOMAIN.

#include "ofi/in_turn.h"

#include "ofi/endpoint.h"

namespace ibx::ofi {
namespace {

template <auto& table, auto slot>
constexpr InTurn<Ep, table, slot> kInTurn;

fi_ops_msg message_ops_in_turn{
    .size = sizeof(fi_ops_msg),
    .recv = kInTurn<message_ops, &fi_ops_msg::recv>,
    .recvv = kInTurn<message_ops, &fi_ops_msg::recvv>,
    .recvmsg = kInTurn<message_ops, &fi_ops_msg::recvmsg>,
    .send = kInTurn<message_ops, &fi_ops_msg::send>,
    .sendv = kInTurn<message_ops, &fi_ops_msg::sendv>,
    .sendmsg = kInTurn<message_ops, &fi_ops_msg::sendmsg>,
    .inject = kInTurn<message_ops, &fi_ops_msg::inject>,
    .senddata = kInTurn<message_ops, &fi_ops_msg::senddata>,
    .injectdata = kInTurn<message_ops, &fi_ops_msg::injectdata>,
};

fi_ops_tagged tagged_ops_in_turn{
    .size = sizeof(fi_ops_tagged),
    .recv = kInTurn<tagged_ops, &fi_ops_tagged::recv>,
    .recvv = kInTurn<tagged_ops, &fi_ops_tagged::recvv>,
    .recvmsg = kInTurn<tagged_ops, &fi_ops_tagged::recvmsg>,
    .send = kInTurn<tagged_ops, &fi_ops_tagged::send>,
    .sendv = kInTurn<tagged_ops, &fi_ops_tagged::sendv>,
    .sendmsg = kInTurn<tagged_ops, &fi_ops_tagged::sendmsg>,
    .inject = kInTurn<tagged_ops, &fi_ops_tagged::inject>,
    .senddata = kInTurn<tagged_ops, &fi_ops_tagged::senddata>,
    .injectdata = kInTurn<tagged_ops, &fi_ops_tagged::injectdata>,
};

fi_ops_rma rma_ops_in_turn{
    .size = sizeof(fi_ops_rma),
    .read = kInTurn<rma_ops, &fi_ops_rma::read>,
    .readv = kInTurn<rma_ops, &fi_ops_rma::readv>,
    .readmsg = kInTurn<rma_ops, &fi_ops_rma::readmsg>,
    .write = kInTurn<rma_ops, &fi_ops_rma::write>,
    .writev = kInTurn<rma_ops, &fi_ops_rma::writev>,
    .writemsg = kInTurn<rma_ops, &fi_ops_rma::writemsg>,
    .inject = kInTurn<rma_ops, &fi_ops_rma::inject>,
    .writedata = kInTurn<rma_ops, &fi_ops_rma::writedata>,
    .injectdata = kInTurn<rma_ops, &fi_ops_rma::injectdata>,
};

fi_ops_atomic atomic_ops_in_turn{
    .size = sizeof(fi_ops_atomic),
    .write = kInTurn<atomic_ops, &fi_ops_atomic::write>,
    .writev = kInTurn<atomic_ops, &fi_ops_atomic::writev>,
    .writemsg = kInTurn<atomic_ops, &fi_ops_atomic::writemsg>,
    .inject = kInTurn<atomic_ops, &fi_ops_atomic::inject>,
    .readwrite = kInTurn<atomic_ops, &fi_ops_atomic::readwrite>,
    .readwritev = kInTurn<atomic_ops, &fi_ops_atomic::readwritev>,
    .readwritemsg = kInTurn<atomic_ops, &fi_ops_atomic::readwritemsg>,
    .compwrite = kInTurn<atomic_ops, &fi_ops_atomic::compwrite>,
    .compwritev = kInTurn<atomic_ops, &fi_ops_atomic::compwritev>,
    .compwritemsg = kInTurn<atomic_ops, &fi_ops_atomic::compwritemsg>,
    .writevalid = kInTurn<atomic_ops, &fi_ops_atomic::writevalid>,
    .readwritevalid = kInTurn<atomic_ops, &fi_ops_atomic::readwritevalid>,
    .compwritevalid = kInTurn<atomic_ops, &fi_ops_atomic::compwritevalid>,
};

fi_ops_collective collective_ops_in_turn{
    .size = sizeof(fi_ops_collective),
    .barrier = kInTurn<collective_ops, &fi_ops_collective::barrier>,
    .broadcast = kInTurn<collective_ops, &fi_ops_collective::broadcast>,
    .alltoall = kInTurn<collective_ops, &fi_ops_collective::alltoall>,
    .allreduce = kInTurn<collective_ops, &fi_ops_collective::allreduce>,
    .allgather = kInTurn<collective_ops, &fi_ops_collective::allgather>,
    .reduce_scatter = kInTurn<collective_ops, &fi_ops_collective::reduce_scatter>,
    .reduce = kInTurn<collective_ops, &fi_ops_collective::reduce>,
    .scatter = kInTurn<collective_ops, &fi_ops_collective::scatter>,
    .gather = kInTurn<collective_ops, &fi_ops_collective::gather>,
    .msg = kInTurn<collective_ops, &fi_ops_collective::msg>,
    .barrier2 = kInTurn<collective_ops, &fi_ops_collective::barrier2>,
};

} // namespace

void use_ops_in_turn(fid_ep& ep) {
    ep.msg = &message_ops_in_turn;
    ep.tagged = &tagged_ops_in_turn;
    ep.rma = &rma_ops_in_turn;
    ep.atomic = &atomic_ops_in_turn;
    ep.collective = &collective_ops_in_turn;
}

} // namespace ibx::ofi
