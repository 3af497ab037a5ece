#include "link/datagram/datagram_link.h"

#include "support/failure.h"
#include "support/threads/cancellation.h"

namespace ibx::datagram {
namespace {

constexpr unsigned kMostCallsInFlight = 64;
constexpr Duration kPatienceForGoodbyes = std::chrono::milliseconds(10); // with no completion
constexpr Duration kEpoch =
    std::chrono::milliseconds(64); // in which a peer has to send, to count as a sender

} // namespace

DatagramLink::DatagramLink(const verbs::VerbsLink& link, verbs::Frontend& frontend, Keeper& keeper,
                           Counts& counts)
    : shared_(link.resources().adapter, link.resources().settings,
              link.resources().send_path.limits.inline_bytes, counts, keeper.wake_event,
              keeper.service_event),
      link_(link),
      frontend_(frontend),
      keeper_(keeper) {
    try {
        frontend_.wake_set.add(shared_.qp.fd());
        for (const int fd : {shared_.qp.fd(), shared_.channel->fd()}) frontend_.service_set.add(fd);
    } catch (...) {
        unwatch();
        throw;
    }
    frontend_.service_set.mute(shared_.qp.fd(), true);
    inbox_.arrival = &shared_.service_event;
    shared_.adapter->subscribe(inbox_);
}

DatagramLink::~DatagramLink() {
    shared_.adapter->unsubscribe(inbox_);
    for (DatagramConnection& connection : shared_.alive) connection.close();
    delete_all(shared_.closed);
    finish_goodbyes();
    unwatch();
}

// Those that are still in the send queue would be lost with it.
void DatagramLink::finish_goodbyes() noexcept {
    const Uncancellable uncancellable;
    for (TimePoint limit = now() + kPatienceForGoodbyes; shared_.owes_goodbyes() && now() < limit;) {
        const std::span<const ibv_wc> completions = shared_.qp.poll();
        if (completions.empty()) wait_readable(-1, now() + kPatienceForGoodbyes / 100);
        for (const ibv_wc& completion : completions) {
            if (completion.status != IBV_WC_SUCCESS) return;
            if (!verbs::is_send(completion)) continue;
            shared_.on_sent(verbs::sequence_of(completion));
            limit = now() + kPatienceForGoodbyes;
        }
    }
}

void DatagramLink::unwatch() noexcept {
    frontend_.wake_set.remove(shared_.qp.fd());
    frontend_.service_set.remove(shared_.qp.fd());
    frontend_.service_set.remove(shared_.channel->fd());
}

// The link owns it, and frees it after close().
DatagramHandle DatagramLink::create() {
    if (shared_.fatal_error)
        ibx::fail(FI_EIO, "the queue pair for datagrams has failed: ", shared_.fatal_error);
    const Slot slot = shared_.add_association();
    try {
        return DatagramHandle(new DatagramConnection(shared_, slot));
    } catch (...) {
        shared_.free_association(slot);
        throw;
    }
}

DatagramHandle DatagramLink::connect(const Address& local, const Address& remote, Bytes greeting,
                                     const verbs::Preamble& preamble) {
    const auto [source, destination] = link_.ends_for(local, remote);
    DatagramHandle connection = create();
    connection->queue_connect(source, destination, greeting, preamble);
    start_queued_calls();
    return connection;
}

DatagramHandle DatagramLink::accept(verbs::VerbsRequest& request, Bytes greeting,
                                    const verbs::Preamble& preamble) {
    DatagramHandle connection = create();
    connection->accept(request, greeting, preamble);
    return connection;
}

void DatagramLink::start_queued_calls() noexcept {
    while (shared_.calls_in_flight < kMostCallsInFlight && !shared_.undialled.empty())
        shared_.undialled.front().start_connect();
}

Association* DatagramLink::dormant_at(Slot slot, const void* holder) {
    Association* const association = shared_.find(slot);
    return association && association->dormant && association->holder == holder ? association : nullptr;
}

DatagramHandle DatagramLink::wake(Slot slot, const void* holder) {
    if (shared_.fatal_error || !dormant_at(slot, holder)) return nullptr;
    return DatagramHandle(new DatagramConnection(shared_, slot));
}

void DatagramLink::drop(Slot slot, const void* holder) noexcept {
    if (dormant_at(slot, holder)) shared_.free_association(slot);
}

// Handles these completions, and polls for more until there are events or the CQ is empty.
[[gnu::noinline]] std::span<LinkEvent> DatagramLink::handle(std::span<const ibv_wc> completions) noexcept {
    shared_.events.clear();
    for (;; completions = {}) {
        if (completions.empty()) {
            if (shared_.has_work) run_deferred_work();
            if (!shared_.fatal_error) completions = shared_.qp.poll();
            if (completions.empty() && shared_.scheduled.empty() &&
                (shared_.starved.empty() || !shared_.qp.can_send()))
                return {};
        }
        for (const ibv_wc& completion : completions) {
            if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
                shared_.fail("a work request failed");
            } else if (!verbs::is_send(completion)) {
                on_received(completion);
            } else {
                shared_.on_sent(verbs::sequence_of(completion));
            }
        }
        progress_connections();
        if (!shared_.events.empty()) return shared_.events.all();
    }
}

void DatagramLink::progress_connections() noexcept {
    while (shared_.events.has_room()) {
        if (!shared_.starved.empty() && shared_.qp.can_send()) {
            shared_.starved.pop_front().progress();
        } else if (!shared_.scheduled.empty()) {
            shared_.scheduled.pop_front().progress();
        } else {
            return;
        }
    }
    shared_.has_work = true;
}

// Until a datagram has shown the key of its slot, it costs nothing but its count.
void DatagramLink::on_received(const ibv_wc& completion) noexcept {
    verbs::ReceiveBuffer& buffer = verbs::buffer_of(completion);
    if (shared_.qp.give_back(buffer)) shared_.has_work = true;
    constexpr size_t kBeforePayload = kGrhSize + sizeof(Header);
    if (completion.byte_len < kBeforePayload) return void(++shared_.counts.drops);
    const auto header = load<Header>(buffer.data() + kGrhSize);
    Association* const association = shared_.find(header.slot);
    if (!association || association->key != header.key || header.key == 0)
        return void(++shared_.counts.drops);

    const Bytes payload(buffer.data() + kBeforePayload, completion.byte_len - kBeforePayload);
    if (association->dormant ||
        !static_cast<DatagramConnection*>(association->holder)->take_data_frame(header, payload)) [[unlikely]]
        on_other_datagram(*association, header, payload, completion);
}

[[gnu::noinline]] void DatagramLink::on_other_datagram(Association& association, const Header& header,
                                                       Bytes payload, const ibv_wc& completion) noexcept {
    if (!is_well_formed(header, payload.size())) return void(++shared_.counts.drops);
    if (association.dormant && !wakes(association, header)) return;
    static_cast<DatagramConnection*>(association.holder)->on_datagram(header, payload, completion);
}

// Only a new packet needs the connection. A peer that is watching this side is answered without it.
bool DatagramLink::wakes(Association& association, const Header& header) noexcept {
    if (is_after(header.ack, association.sent.sequence)) {
        ++shared_.counts.drops;
        return false;
    }
    const uint32_t ahead = header.sequence - association.received.expected;
    const bool is_duplicate = is_sequenced(header.type) && int32_t(ahead) < 0;
    if (is_sequenced(header.type) && ahead < kMostInFlight) {
        Connection* const woken = keeper_.on_stirred(association.holder);
        if (woken) shared_.events.add(woken, LinkEvent::Kind::woken);
        return woken && !association.dormant;
    }
    if (header.type == PacketType::goodbye) {
        shared_.free_association(header.slot);
    } else if (header.type != PacketType::probe && !is_duplicate) {
        shared_.counts.drops += header.type != PacketType::report;
    } else if (shared_.qp.can_send()) {
        shared_.counts.duplicates += is_duplicate;
        ++shared_.counts.reports;
        const Report report{.echo = header.stamp};
        shared_.post(association, shared_.header_of_dormant(association, PacketType::report),
                     std::as_bytes(std::span(&report, 1)));
    }
    return false;
}

[[gnu::noinline]] void DatagramLink::run_deferred_work() noexcept {
    shared_.has_work = false;
    shared_.chunks.free_spent();
    if (!shared_.closed.empty()) delete_all(shared_.closed);
    if (!shared_.fatal_error) return shared_.qp.repost();
    for (DatagramConnection& connection : shared_.alive)
        connection.go_down(FI_EIO, "the queue pair for datagrams has failed: ", shared_.fatal_error);
}

void DatagramLink::arm() noexcept {
    if (!shared_.fatal_error && !shared_.qp.arm()) shared_.wake_event.signal();
}

TimePoint DatagramLink::service(TimePoint now) noexcept {
    shared_.reminded = true; // so that what follows signals nothing
    while (const std::optional<verbs::AdapterEvent> event = shared_.adapter->next_event(inbox_)) {
        if (shared_.qp.owns(*event)) shared_.fail(ibv_event_type_str(event->type));
    }
    if (shared_.qp.is_unreadable()) shared_.fail("it cannot be used");
    while (const std::optional<verbs::CmEvent> event = shared_.channel->next()) {
        if (event->context) static_cast<DatagramConnection*>(event->context)->on_cm_event(*event);
    }
    if (now >= next_epoch_) {
        next_epoch_ = now + kEpoch;
        shared_.begin_epoch();
    }
    shared_.timers.advance(now, [](DatagramConnection& connection) { connection.on_timer(); });
    start_queued_calls();
    shared_.reminded = false;
    // The caller may still be reading frames in spent buffers, so only the next poll reposts them.
    shared_.has_work = true;

    if (shared_.fatal_error) {
        unwatch(); // a removed adapter's descriptors stay readable for ever
        return kNever;
    }
    const bool is_idle = shared_.awake == 0 && shared_.qp.arm();
    if (std::exchange(left_to_service_, is_idle) != is_idle)
        frontend_.service_set.mute(shared_.qp.fd(), !is_idle);
    return shared_.timers.next_due();
}

} // namespace ibx::datagram
