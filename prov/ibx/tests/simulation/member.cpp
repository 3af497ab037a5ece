#include <poll.h>

#include <cstring>

#include "simulation/cluster.h"

namespace ibx::simulation {
namespace {

using Kind = Record::Kind;

// A member's memory: its counter, what peers read, what they write, and then buffers that are each used once.
constexpr size_t kReadableAt = 64;
constexpr size_t kWritableAt = kReadableAt + kLargestMessage;
constexpr size_t kExposedBytes = 2 * kMiB;
constexpr size_t kMemoryBytes = kGiB;
constexpr size_t kPage = 4 * kKiB;
constexpr uint16_t kPort = 7000;

} // namespace

Member::Member(size_t index, const Hosts& hosts, const char* rails, const Options& options, Ledger& ledger,
               uint64_t& digest)
    : index_(index),
      hosts_(hosts),
      rails_(rails),
      options_(on_adapter(index, options, kPort)),
      ledger_(ledger),
      digest_(digest),
      pages_(kPage + kMemoryBytes),
      memory_(pages_.subspan(kPage)),
      memory_used_(kExposedBytes),
      exposed_used_(kWritableAt),
      peers_(hosts.size()) {
    fill(memory_.subspan(kReadableAt, kLargestMessage), index);
    start();
}

Address Member::address_of(size_t member) const { return on_adapter(member, {}, kPort).source; }

void Member::start() {
    ++incarnation_;
    const OnHost host(hosts_.adapters_of(index_), rails_);
    node_.emplace(options_);
    node_->pause();
    expose();
    for (size_t peer = 0; peer < peers_.size(); ++peer) peers_[peer] = node_->insert(address_of(peer));
    if (options_.wait == FI_WAIT_FD) check(fi_control(&node_->cq->fid, FI_GETWAIT, &wait_fd_));
    asleep_ = false;
}

void Member::stop() {
    collect();
    check(try_close(node_->endpoint));
    ledger_.forget(index_);
    region_ = {};
    node_.reset();
}

void Member::expose() {
    const size_t lead = region_has_first_page_ ? kPage : 0;
    region_ = node_->expose(pages_.subspan(kPage - lead, lead + kExposedBytes));
    region_.remote.address += lead;
}

void Member::move_region() {
    node_->domain->next_key = region_.remote.key;
    region_ = {};
    region_has_first_page_ = !region_has_first_page_;
    expose();
    asleep_ = false;
}

uint64_t Member::take_counted_writes() {
    fid_cntr* writes = node_->counter(FI_REMOTE_WRITE);
    const uint64_t count = fi_cntr_read(writes);
    check(fi_cntr_set(writes, 0));
    return count;
}

void Member::remove(size_t peer) { check(fi_av_remove(node_->av.get(), &peers_[peer], 1, 0)); }

void Member::insert(size_t peer) {
    peers_[peer] = node_->insert(address_of(peer));
    asleep_ = false;
}

Buffer Member::take_memory(size_t size) {
    require(memory_used_ + size <= kMemoryBytes, "the member has memory left");
    return memory_.subspan(std::exchange(memory_used_, memory_used_ + (size + 7) / 8 * 8), size);
}

Remote Member::remote(Buffer place) const { return region_.remote + (place.data() - memory_.data()); }

uint64_t Member::counter() const { return *reinterpret_cast<const uint64_t*>(memory_.data()); }

Record& Member::open(Kind kind, size_t peer, size_t size, uint64_t flags) {
    Record& record = ledger_.open({kind, index_, incarnation_, peer, take_memory(size), {}, flags});
    if (kind == Kind::send || kind == Kind::write) fill(record.local, record.number);
    return record;
}

void Member::posted(long result) {
    asleep_ = false;
    result == -FI_EAGAIN ? ledger_.withdraw() : void(check(result));
}

void Member::send(size_t to, size_t size, uint64_t flags, size_t pieces) {
    Record& record = open(Kind::send, to, size, flags);
    if (flags & FI_INJECT) {
        const long result = fi_tinject(node_->ep(), record.local.data(), size, peers_[to], record.number);
        std::memset(record.local.data(), kBlank, record.local.size());
        return posted(result);
    }
    std::vector<iovec> parts;
    for (size_t piece = 0; piece < pieces; ++piece) {
        const size_t start = size * piece / pieces;
        parts.push_back({record.local.data() + start, size * (piece + 1) / pieces - start});
    }
    const fi_msg_tagged message{parts.data(), nullptr, pieces, peers_[to], record.number, 0, &record, 0};
    posted(fi_tsendmsg(node_->ep(), &message, flags | FI_COMPLETION));
}

void Member::receive(size_t from, size_t size) {
    Record& record = open(Kind::receive, from, size);
    const fi_addr_t source = from == kAnyMember ? FI_ADDR_UNSPEC : peers_[from];
    posted(fi_trecv(node_->ep(), record.local.data(), size, nullptr, source, 0, ~uint64_t{0}, &record));
}

void Member::write(Member& target, size_t size, uint64_t flags) {
    if (target.exposed_used_ + size > kExposedBytes) return;
    Record& record = open(Kind::write, target.index_, size, flags);
    ledger_.aim(record, target.memory_.subspan(target.exposed_used_, size));
    target.exposed_used_ += size;
    const Remote place = target.remote(record.remote);
    if (flags == FI_INJECT) {
        return posted(fi_inject_write(node_->ep(), record.local.data(), size, peers_[record.peer],
                                      place.address, place.key));
    }
    if (flags & FI_INJECT) {
        return posted(fi_inject_writedata(node_->ep(), record.local.data(), size, record.number,
                                          peers_[record.peer], place.address, place.key));
    }
    const iovec part{record.local.data(), size};
    const fi_rma_iov range{place.address, size, place.key};
    const fi_msg_rma message{&part, nullptr, 1, peers_[record.peer], &range, 1, &record, record.number};
    posted(fi_writemsg(node_->ep(), &message, flags | FI_COMPLETION));
}

void Member::read(Member& target, size_t size) {
    Record& record = open(Kind::read, target.index_, size);
    record.remote = target.memory_.subspan(kWritableAt - size, size);
    const Remote place = target.remote(record.remote);
    posted(fi_read(node_->ep(), record.local.data(), size, nullptr, peers_[record.peer], place.address,
                   place.key, &record));
}

void Member::add(Member& target) {
    static constexpr uint64_t kOne = 1;
    Record& record = open(Kind::add, target.index_, sizeof kOne);
    const Remote place = target.region_.remote;
    posted(fi_fetch_atomic(node_->ep(), &kOne, 1, nullptr, record.local.data(), nullptr, peers_[record.peer],
                           place.address, place.key, FI_UINT64, FI_SUM, &record));
}

void Member::cancel(Record& receive) {
    receive.cancelled = true;
    check(fi_cancel(&node_->endpoint->fid, &receive));
    asleep_ = false;
}

bool Member::collect() {
    pollfd wake{wait_fd_, POLLIN, 0};
    if (asleep_ && poll(&wake, 1, 0) == 0) return false;
    bool any = false;
    while (const auto entry = read_entry(node_->cq.get())) {
        ledger_.complete(index_, *entry);
        const auto* record = static_cast<const Record*>(entry->op_context);
        for (const uint64_t value :
             {record ? record->number : 0, uint64_t(entry->err), uint64_t(elapsed().count())}) {
            mix(digest_, value);
        }
        any = true;
    }
    fid* queue = &node_->cq->fid;
    asleep_ = wait_fd_ >= 0 && fi_trywait(node_->domain->fabric.get(), &queue, 1) == 0;
    return any;
}

} // namespace ibx::simulation
