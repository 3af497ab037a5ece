#include "ofi/cq.h"

#include "ofi/in_turn.h"
#include "ofi/later_fields.h"

namespace ibx::ofi {
namespace {

size_t entry_size(fi_cq_format& format) {
    if (format == FI_CQ_FORMAT_UNSPEC) format = FI_CQ_FORMAT_CONTEXT;
    if (format == FI_CQ_FORMAT_CONTEXT) return sizeof(fi_cq_entry);
    if (format == FI_CQ_FORMAT_MSG) return sizeof(fi_cq_msg_entry);
    if (format == FI_CQ_FORMAT_DATA) return sizeof(fi_cq_data_entry);
    require(format == FI_CQ_FORMAT_TAGGED, "the completion format is unknown");
    return sizeof(fi_cq_tagged_entry);
}

ssize_t outcome(const CompletionQueue& queue, size_t entries, size_t count) {
    if (entries > 0) return static_cast<ssize_t>(entries);
    if (queue.empty()) [[likely]]
        return -FI_EAGAIN;
    return queue.error_is_next() ? -FI_EAVAIL : count == 0 ? 0 : -FI_EAGAIN;
}

[[gnu::always_inline]] inline size_t collect(Worker& worker, CompletionQueue& queue, void* array,
                                             size_t count) {
    return queue.collect(
        array, count, [&]() __attribute__((always_inline)) { worker.poll(); });
}

constexpr uint8_t kReadsBetweenLooks = 7;

// For a read that has enough entries without a poll. Some of those must poll, or a program whose queue is
// never empty would make no progress. They do not while the queue shrinks, since a poll can bring more than
// those reads take, and a fast peer would then fill the memory.
void poll_unless_draining(Cq& cq) {
    if (cq.reads_until_look > 0) {
        --cq.reads_until_look;
        return;
    }
    if (cq.queue.size() >= cq.size_at_last_look) cq.worker->poll();
    cq.size_at_last_look = cq.queue.size();
    cq.reads_until_look = kReadsBetweenLooks;
}

// The general form of read(). It takes queued entries first, and polls if it has emptied the queue.
[[gnu::noinline]] ssize_t read_general(Cq& cq, void* array, size_t count) {
    return locked(cq.worker->lock, [&] {
        require(array || count == 0, "fi_cq_read got no array");
        auto* next = static_cast<std::byte*>(array);
        size_t entries = cq.queue.has_entries() ? cq.queue.take(next, count, nullptr) : 0;
        if (!cq.queue.has_entries() || count == 0) {
            entries += collect(*cq.worker, cq.queue, next, count - entries);
            cq.reads_until_look = kReadsBetweenLooks;
        } else {
            poll_unless_draining(cq);
        }
        return outcome(cq.queue, entries, count);
    });
}

// A caller that finds entries waiting wants those first, so most of its reads do no more than take them.
[[gnu::noinline]] ssize_t read_queued(Cq& cq, void* array, size_t count) {
    if (const BiasedLock::Bias held(cq.worker->lock); held && array && cq.reads_until_look > 0) {
        if (const size_t entries = cq.queue.take_plain(array, count)) {
            --cq.reads_until_look;
            return static_cast<ssize_t>(entries);
        }
    }
    return read_general(cq, array, count);
}

// For a read that took nothing though its poll queued something: an error is next, or `count` was 0.
[[gnu::noinline]] ssize_t result_if_none_taken(const CompletionQueue& queue) {
    return queue.error_is_next() ? -FI_EAVAIL : 0;
}

// With the biased lock and an empty queue, the poll writes completions straight into the caller's array.
ssize_t read(fid_cq* handle, void* array, size_t count) {
    Cq& cq = Cq::from(handle);
    Worker& worker = *cq.worker;
    if (const BiasedLock::Bias held(worker.lock); held && cq.queue.empty() && array) [[likely]] {
        if (const size_t entries = collect(worker, cq.queue, array, count))
            return static_cast<ssize_t>(entries);
        if (!cq.queue.has_entries()) [[likely]]
            return -FI_EAGAIN;
        return result_if_none_taken(cq.queue);
    }
    return read_queued(cq, array, count);
}

ssize_t read_from(fid_cq* handle, void* array, size_t count, fi_addr_t* sources) {
    return Cq::data_call(handle, [&](Cq& cq) {
        require(array || count == 0, "fi_cq_readfrom got no array");
        if (cq.queue.size() < count || count == 0) {
            cq.worker->poll();
        } else {
            poll_unless_draining(cq);
        }
        auto* next = static_cast<std::byte*>(array);
        return outcome(cq.queue, cq.queue.take(next, count, sources), count);
    });
}

// With FI_SOURCE_ERR an entry may turn out to be an error, so none goes straight into the caller's array.
ssize_t read_indirectly(fid_cq* cq, void* array, size_t count) {
    return read_from(cq, array, count, nullptr);
}

// Other providers have no data for these, so programs read them into uninitialised entries.
bool has_no_error_data(int error) {
    return error == FI_ECANCELED || error == FI_ETRUNC || error == FI_ENOMSG;
}

// Gives the reason as err_data. It ends in a zero byte however little room the caller has for it.
void give_reason(Cq& cq, const CompletionQueue::Error& error, fi_cq_err_entry& entry) {
    const uint32_t version = cq.domain->fabric->api_version;
    const size_t room = cq.error_data.room_for(version, entry.err_data, entry.err_data_size);
    const size_t length = std::min(error.reason.size(), room - 1);
    std::array<char, kMaxErrorData> text{};
    error.reason.copy(text.data(), length);
    const size_t size = has_no_error_data(error.code) ? 0 : length + 1;
    cq.error_data.give(std::as_bytes(std::span(text).first(size)), version, entry.err_data,
                       entry.err_data_size);
}

void give_source(Cq& cq, const Address& source, fi_cq_err_entry& entry) {
    const SocketName name = source.name();
    cq.error_data.give(std::as_bytes(std::span(&name, 1)).first(source.size()),
                       cq.domain->fabric->api_version, entry.err_data, entry.err_data_size);
}

ssize_t read_error(fid_cq* handle, fi_cq_err_entry* entry, uint64_t flags) {
    return Cq::data_call(handle, [&](Cq& cq) -> ssize_t {
        require(entry, "fi_cq_readerr got no entry");
        require_flags(flags, 0);
        if (!cq.queue.has_error()) return -FI_EAGAIN;
        CompletionQueue::Error error = cq.queue.take_error();
        std::memcpy(static_cast<void*>(entry), &error.entry, sizeof error.entry);
        entry->olen = error.dropped;
        entry->err = entry->prov_errno = error.code;
        if (cq.domain->fabric->api_version >= FI_VERSION(1, 20)) tail_of(*entry).src_addr = FI_ADDR_NOTAVAIL;
        // An FI_PEEK that finds nothing is frequent and reaches no counter, so it need not read the clock.
        if (error.code != FI_ENOMSG && !cq.queue.has_error()) cq.errors_read_at = now();

        if (error.source) {
            give_source(cq, *error.source, *entry);
        } else {
            give_reason(cq, error, *entry);
        }
        return 1;
    });
}

bool holds_more_than(const Cq& cq, size_t count) {
    const Turn turn(cq);
    const BiasedLock::Owner held(cq.worker->lock);
    return count > 0 && cq.queue.size() > count;
}

ssize_t wait_and_read_from(fid_cq* handle, void* array, size_t count, fi_addr_t* sources,
                           const void* condition, int timeout) {
    Cq& cq = Cq::from(handle);
    return sleeping([&](const Uncancellable& uncancellable) {
        require(cq.queue.wakeup.has_value(),
                "the completion queue has no wait object; open it with FI_WAIT_UNSPEC");
        require(array || count == 0, "fi_cq_sread got no array");
        const size_t threshold = cq.has_threshold ? std::min(reinterpret_cast<size_t>(condition), count) : 0;
        // A wait always polls, which a reader that is behind must not.
        ssize_t result =
            holds_more_than(cq, count) ? fi_cq_readfrom(handle, array, count, sources) : -FI_EAGAIN;
        if (result != -FI_EAGAIN) return result;
        const TimePoint deadline = deadline_after(timeout);
        std::optional<uint64_t> signals_before;
        const Cq::WaitEnd end = cq.wait(*cq.queue.wakeup, deadline, uncancellable, [&](bool) {
            const bool enough = cq.queue.size() >= std::max<size_t>(threshold, 1) || cq.queue.has_error();
            if (!signals_before) signals_before = cq.signals;
            if (!enough && !std::exchange(cq.signalled, false) && cq.signals == signals_before) return false;
            auto* next = static_cast<std::byte*>(array);
            result = outcome(cq.queue, cq.queue.take(next, count, sources), count);
            return true;
        });
        return end == Cq::WaitEnd::ready ? result : fi_cq_readfrom(handle, array, count, sources);
    });
}

ssize_t wait_and_read(fid_cq* handle, void* array, size_t count, const void* condition, int timeout) {
    return wait_and_read_from(handle, array, count, nullptr, condition, timeout);
}

// A control call, because it always comes from a second thread, whatever the threading model.
int signal(fid_cq* handle) {
    return Cq::control_call(handle, [&](Cq& cq) {
        require(cq.queue.wakeup.has_value(), "the completion queue has no wait object");
        cq.signalled = true;
        ++cq.signals;
        cq.queue.wakeup->signal();
    });
}

const char* describe_error(fid_cq*, int error, const void* data, char* buffer, size_t size) {
    return error_text(
        error,
        has_no_error_data(error) || error == FI_EADDRNOTAVAIL ? nullptr : static_cast<const char*>(data),
        buffer, size);
}

int control_cq(fid* handle, int command, void* argument) {
    return Cq::control_call(handle, [&](Cq& cq) {
        return control_wait(command, argument, cq.wait_object,
                            cq.queue.wakeup ? cq.queue.wakeup->export_fd() : -1);
    });
}

fi_ops cq_fid_ops = fid_ops(Cq::close, kUnsupported, control_cq);
fi_ops_cq cq_ops{sizeof(fi_ops_cq),  read,   read_from,     read_error, wait_and_read,
                 wait_and_read_from, signal, describe_error};
fi_ops_cq indirect_cq_ops{sizeof(fi_ops_cq), read_indirectly,    read_from, read_error,
                          wait_and_read,     wait_and_read_from, signal,    describe_error};

template <fi_ops_cq& table>
fi_ops_cq cq_ops_in_turn{sizeof(fi_ops_cq),
                         InTurn<Cq, table, &fi_ops_cq::read, CallKind::polls>(),
                         InTurn<Cq, table, &fi_ops_cq::readfrom, CallKind::polls>(),
                         InTurn<Cq, table, &fi_ops_cq::readerr>(),
                         wait_and_read,
                         wait_and_read_from,
                         signal,
                         describe_error};

} // namespace

Cq::Cq(Domain& owner, fi_cq_attr& attributes, void* context)
    : Object(FI_CLASS_CQ, cq_fid_ops, context),
      Resident(owner.workers),
      domain(owner),
      queue(entry_size(attributes.format)),
      wait_object(choose_wait_object(attributes.wait_obj)),
      has_threshold(attributes.wait_cond == FI_CQ_COND_THRESHOLD) {
    owner.refuse_if_inherited();
    require_flags(attributes.flags, FI_AFFINITY);
    require(wait_object == FI_WAIT_NONE || has_threshold || attributes.wait_cond == FI_CQ_COND_NONE,
            "the wait condition is unknown");
    if (wait_object != FI_WAIT_NONE) queue.wakeup.emplace(worker->links.wake_fds());
    ops = pool.serialised ? &cq_ops : &cq_ops_in_turn<cq_ops>;
    if (attributes.wait_obj == FI_WAIT_SET)
        in_wait_set.emplace(attributes.wait_set, fid, queue.wakeup->export_armed_fd());
}

void Cq::expect_source_errors() {
    fi_ops_cq* const indirect = pool.serialised ? &indirect_cq_ops : &cq_ops_in_turn<indirect_cq_ops>;
    if (ops != indirect) ops = indirect; // other threads may be reading it
}

bool Cq::prepare_to_sleep() {
    const Turn turn(*this);
    const BiasedLock::Owner held(worker->lock);
    require(queue.wakeup.has_value(), "the completion queue has no wait object");
    if (!worker->settle() || !queue.empty() || std::exchange(signalled, false)) return false;
    if (queue.wakeup->take_remembered_signal()) return false;
    queue.wakeup->arm();
    return true;
}

} // namespace ibx::ofi
