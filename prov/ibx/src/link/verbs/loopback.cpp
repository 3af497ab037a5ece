#include "link/verbs/loopback.h"

#include <sys/mman.h>

#include "link/verbs/udcm/port_tables.h"
#include "memory/memlock.h"
#include "support/failure.h"

namespace ibx::verbs {
namespace {

constexpr size_t kLoopbackBytes = 64 << 10;
constexpr Duration kLoopbackPatience = std::chrono::seconds(5); // far beyond the queue pair's own retries

} // namespace

Loopback::Loopback(std::shared_ptr<Adapter> adapter, const Settings& settings)
    : adapter_(std::move(adapter)),
      buffer_(kLoopbackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS) {
    if (adapter_->is_iwarp()) fail(FI_EOPNOTSUPP, "an iWARP adapter cannot connect a queue pair to itself");
    registration_ = adapter_->cache().pin(buffer_.data(), buffer_.size(),
                                          Access::local_write | Access::remote_read | Access::remote_write);
    if (!registration_)
        fail(registration_.error(), explain_pin_failure(registration_.error(), buffer_.size()));
    cq_.reset(ibv_create_cq(adapter_->context(), 1, nullptr, nullptr, 0));
    if (!cq_) fail_to_create("a completion queue");
    // Without sq_sig_all, mlx5 never scatters a short READ into its completion for the CPU to copy.
    ibv_qp_init_attr init_attr = Adapter::qp_init_attr({.slots = 1, .sges = 1}, cq_.get());
    qp_.reset(ibv_create_qp(adapter_->pd(), &init_attr));
    if (!qp_) fail_to_create("a queue pair");
    connect(settings);
}

void Loopback::connect(const Settings& settings) {
    const Port& port = adapter_->port();
    const udcm::PortTables tables(adapter_->context(), port.number, udcm::TableChoice(settings));
    if (const std::string lack = tables.lack(); !lack.empty())
        fail(FI_EADDRNOTAVAIL, domain_name(port), " ", lack);
    const udcm::PortTables::Gid& own = tables.gids().front();
    ibv_qp_attr attributes{
        .path_mtu = tables.mtu(),
        .dest_qp_num = qp_->qp_num,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .ah_attr = tables.path(own, own.address.with_locator({qp_->qp_num, tables.lid()}), {}),
        .pkey_index = tables.pkey().index,
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
        .port_num = uint8_t(port.number),
        .timeout = 14, // 67 ms
        .retry_cnt = 3};
    const auto move_to = [&](ibv_qp_state state, int mask) {
        attributes.qp_state = state;
        check_verb(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | mask),
                   "connecting a queue pair to itself");
    };
    move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    move_to(IBV_QPS_RTS,
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

void Loopback::load(std::span<std::byte> to, const std::byte* from, uint32_t key) {
    for (size_t done = 0; done < to.size(); done += buffer_.size()) {
        const size_t piece = std::min(to.size() - done, buffer_.size());
        run(IBV_WR_RDMA_WRITE, from + done, piece, key);
        std::memcpy(to.data() + done, buffer_.data(), piece);
    }
}

void Loopback::store(std::byte* to, Bytes from, uint32_t key) {
    for (size_t done = 0; done < from.size(); done += buffer_.size()) {
        const size_t piece = std::min(from.size() - done, buffer_.size());
        std::memcpy(buffer_.data(), from.data() + done, piece);
        run(IBV_WR_RDMA_READ, to + done, piece, key);
    }
    flush(to, key);
}

// The far side is the WRITE's source, so its registration needs no remote right.
void Loopback::flush(const std::byte* address, uint32_t key) { run(IBV_WR_RDMA_WRITE, address, 1, key); }

void Loopback::run(ibv_wr_opcode opcode, const std::byte* memory, size_t size, uint32_t key) {
    ibv_sge far{reinterpret_cast<uintptr_t>(memory), uint32_t(size), key};
    ibv_send_wr wr{.sg_list = &far, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    wr.wr.rdma = {reinterpret_cast<uintptr_t>(buffer_.data()), registration_.keys().remote};
    ibv_send_wr* refused = nullptr;
    check_verb(ibv_post_send(qp_.get(), &wr, &refused), "posting a copy to the adapter");
    ibv_wc completion{.status = IBV_WC_RESP_TIMEOUT_ERR};
    const TimePoint deadline = now() + kLoopbackPatience;
    while (ibv_poll_cq(cq_.get(), 1, &completion) == 0 && now() < deadline) continue;
    if (completion.status != IBV_WC_SUCCESS) {
        fail(FI_EIO, domain_name(adapter_->port()),
             " could not reach GPU memory: ", ibv_wc_status_str(completion.status));
    }
}

} // namespace ibx::verbs
