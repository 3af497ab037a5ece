#include "cases/order_run.h"

#include "cases/order_calls.h"

#include <unistd.h>

namespace ibx::test::order {
namespace {

// A wait polls one side alone, then both, and at last posts the receives that it may depend on.
constexpr unsigned kPollsAlone = 12;
constexpr unsigned kPollsBeforeReceives = 60;
// Far more than it takes to work off all that a program can have sent.
constexpr unsigned kPollsToCatchUp = 2000;
constexpr size_t kListedTransfers = 16;

// What has become of a transfer.
struct Record {
    fi_context2 context;
    fi_context2 probe;
    Payload source;
    // Of a read, a fetch or an unexpected send.
    Payload result;
    bool has_receive = false;
    bool sighted = false;
    bool checked = false;
    bool has_target_entry = false;
    // How many transfers had been posted when its completion was read.
    std::optional<size_t> completed_at;
};

class Run {
public:
    Run(const Setup& setup, const Recipe& recipe)
        : pair_(setup.options),
          initiator_(setup.reversed ? pair_.b : pair_.a),
          target_(setup.reversed ? pair_.a : pair_.b),
          to_target_(setup.reversed ? pair_.to_a : pair_.to_b),
          contract_(initiator_.info()) {
        program_ = make_program(recipe, initiator_.info());
        records_.resize(transfers_.size());
        memory_ = Payload(program_.region_before, Use::sink);
        region_ = target_.expose(memory_);
        if (setup.warm) pair_.warm_up();
        initiator_.pause();
        target_.pause();
    }

    void run() {
        for (const Step& step : program_.steps) take(step);
        check_end();
    }

    [[nodiscard]] std::string last_transfers() const {
        std::string list;
        for (size_t i = posted_ - std::min(posted_, kListedTransfers); i < posted_; ++i)
            list += "\n    " + std::to_string(i) + ": " + transfers_[i].text();
        return list;
    }

private:
    [[nodiscard]] std::string name(size_t index) const {
        return "transfer " + std::to_string(index) + " (" + transfers_[index].text() + ")";
    }

    void demand(bool holds, size_t index, const std::string& otherwise, Where where = {}) const {
        if (!holds) fail(name(index) + " " + otherwise, where);
    }

    void take(const Step& step) {
        switch (step.action) {
            case Step::post:
                return start(step.which);
            case Step::poll_initiator:
            case Step::poll_target:
                for (size_t i = 0; i < step.which; ++i)
                    poll(step.action == Step::poll_target ? target_ : initiator_);
                return;
            case Step::await_completion:
                wait(initiator_, [&] { return records_[step.which].completed_at.has_value(); });
                return check_transmitted(step.which);
            case Step::await_target_entry:
                return wait(target_, [&] { return records_[step.which].has_target_entry; });
            case Step::post_receives:
                return post_receives(step.which);
        }
    }

    void start(size_t index) {
        const Transfer& transfer = transfers_[index];
        Record& record = records_[index];
        if (transfer.kind == Kind::store) {
            overwrite(Buffer(memory_).subspan(transfer.offset), View(transfer.after).first(transfer.size));
            ++posted_;
            return;
        }
        if (transfer.reads() || transfer.unexpected) record.result = Payload(transfer.size);
        if (!transfer.forwards) record.source = Payload(transfer.payload, Use::source);
        if (transfer.kind == Kind::send && !transfer.unexpected) {
            post_receives(transfer.stream);
            receive(index, memory_.data() + transfer.offset);
        }
        Payload& source = transfer.forwards ? records_[*transfer.forwards].result : record.source;
        const Arguments arguments{initiator_.ep(),      to_target_, region_.remote, source.data(),
                                  record.result.data(), index,      &record.context};
        wait(initiator_, [&] {
            const long result = post_transfer(transfer, arguments);
            demand(result == 0 || result == -FI_EAGAIN, index,
                   std::string("is refused: ") + fi_strerror(-result));
            return result == 0;
        });
        ++posted_;
        if (transfer.has(FI_INJECT)) fill(record.source, 0);
        look_at_region();
    }

    void receive(size_t index, uint8_t* buffer) {
        check(post_receive(target_.ep(), transfers_[index], buffer, &records_[index].context));
        records_[index].has_receive = true;
    }

    void post_receives(uint64_t stream) {
        for (size_t i = 0; i < posted_; ++i)
            if (lacks_receive(i) && transfers_[i].stream == stream) receive(i, records_[i].result.data());
    }

    [[nodiscard]] bool lacks_receive(size_t index) const {
        return transfers_[index].unexpected && !records_[index].has_receive;
    }

    // Ends at the very poll that brings the news, so that what the news implies gets no time to come true.
    void wait(Node& first, const std::function<bool()>& done) {
        if (done()) return;
        Node& second = &first == &target_ ? initiator_ : target_;
        const bool adapter_takes_time = (!on_shm() && !on_simulator()) || on_mlx5_model();
        unsigned polls = 0;
        wait_until("the program can go on", [&] {
            if (++polls <= kPollsAlone && adapter_takes_time) usleep(100);
            if (polls == kPollsBeforeReceives)
                for (uint64_t stream = 0; stream < kStreams; ++stream) post_receives(stream);
            poll(polls > kPollsAlone && polls % 2 == 1 ? second : first);
            return done();
        });
    }

    bool poll(Node& node) {
        const std::optional<Completion> entry = read_entry(node.cq.get());
        if (entry && &node == &initiator_) on_completion(*entry);
        if (entry && &node == &target_) on_target_entry(*entry);
        look_at_region();
        return entry.has_value();
    }

    [[nodiscard]] size_t index_of(const Completion& entry) const {
        const size_t index =
            entry.op_context == nullptr
                ? entry.data
                : (uintptr_t(entry.op_context) - uintptr_t(records_.data())) / sizeof(Record);
        if (index >= posted_) fail(std::string("an entry belongs to no transfer: ") + fi_strerror(entry.err));
        return index;
    }

    void on_completion(const Completion& entry) {
        const size_t index = index_of(entry);
        const Transfer& transfer = transfers_[index];
        Record& record = records_[index];
        demand(entry.err == 0, index, std::string("fails: ") + fi_strerror(entry.err));
        demand(transfer.has(FI_COMPLETION) && !record.completed_at, index, "has a completion too many");
        record.completed_at = posted_;
        fill(record.source, 0);
        check_result(index);
        if (transfer.has(FI_MATCH_COMPLETE)) {
            // fi_cq(3): a fenced operation's completion says that earlier ones have reached its level.
            for (size_t i = transfer.has(FI_FENCE) ? 0 : index; i <= index; ++i)
                demand(!lacks_receive(i), i, "has no receive at the completion of " + name(index));
        }
        check_implied(index, Sign::completion);
    }

    void on_target_entry(const Completion& entry) {
        const size_t index = index_of(entry);
        const Transfer& transfer = transfers_[index];
        Record& record = records_[index];
        if (entry.op_context == &record.probe)
            return demand(entry.err == 0, index, "is not found by FI_PEEK, though it must have arrived");
        demand(entry.err == 0, index, std::string("fails at the target: ") + fi_strerror(entry.err));
        demand(transfer.has_target_entry() && !record.has_target_entry, index, "has an entry too many");
        record.has_target_entry = true;
        const bool has_data = (entry.flags & FI_REMOTE_CQ_DATA) != 0;
        demand(has_data == transfer.has(FI_REMOTE_CQ_DATA) && (!has_data || entry.data == index), index,
               "has the wrong CQ data");
        if (transfer.kind == Kind::send) {
            demand(
                entry.len == transfer.size && (transfer.stream == 0 || entry.tag == tag_of(transfer, index)),
                index, "has lost its receive to another message");
        }
        check_result(index);
        check_implied(index, Sign::target_entry);
        // fi_atomic(3): an atomic that completed is visible before the entry of a transfer posted after that.
        for (size_t i = 0; i < index; ++i)
            if (transfers_[i].is_atomic() && records_[i].completed_at.value_or(SIZE_MAX) <= index)
                check_complete(i, index, Sign::target_entry);
    }

    // A transfer's own random bytes show that it has started, whatever the queues say.
    void look_at_region() {
        constexpr size_t kTelling = 8;
        for (size_t i = 0; i < posted_; ++i) {
            const Transfer& transfer = transfers_[i];
            if (records_[i].sighted || records_[i].checked || transfer.kind > Kind::write) continue;
            if (transfer.unexpected || transfer.forwards || transfer.size < kTelling) continue;
            if (std::memcmp(in_region(transfer.offset, kTelling).data(), transfer.after.data(), kTelling) !=
                0)
                continue;
            records_[i].sighted = true;
            check_implied(i, Sign::bytes_in_region);
        }
    }

    void check_result(size_t index) const {
        const Transfer& transfer = transfers_[index];
        const Record& record = records_[index];
        if (transfer.reads())
            demand(contents_of(record.result) == transfer.before, index, "has read the wrong bytes");
        if (transfer.unexpected && record.has_target_entry)
            demand(contents_of(record.result) == transfer.payload, index, "has delivered the wrong bytes");
    }

    void check_implied(size_t seen, Sign sign) {
        const std::vector<size_t> implied = contract_.implied(transfers_, seen, sign);
        for (const size_t index : implied) check_complete(index, seen, sign);
        // These come last, because FI_PEEK lets the target make progress.
        for (const size_t index : implied)
            if (lacks_receive(index) && !std::exchange(records_[index].checked, true)) peek(index);
    }

    void check_complete(size_t index, size_t seen, Sign sign) {
        constexpr const char* kSigns[] = {"the bytes", "the completion", "the target's entry"};
        if (!transfers_[index].writes() || std::exchange(records_[index].checked, true)) return;
        if (is_in_region(index)) return;
        fail(name(index) + " is not in the target's memory, in spite of " + kSigns[size_t(sign)] + " of " +
             name(seen));
    }

    void peek(size_t index) {
        if (transfers_[index].stream == 0) return;
        const fi_msg_tagged probe{.addr = FI_ADDR_UNSPEC,
                                  .tag = tag_of(transfers_[index], index),
                                  .context = &records_[index].probe};
        check(fi_trecvmsg(target_.ep(), &probe, FI_PEEK | FI_COMPLETION));
    }

    // After FI_TRANSMIT_COMPLETE, a transfer no longer depends on its initiator.
    void check_transmitted(size_t index) {
        if (!transfers_[index].has(FI_TRANSMIT_COMPLETE) || !transfers_[index].writes()) return;
        for (unsigned polls = 0; !is_in_region(index); ++polls) {
            demand(polls < kPollsToCatchUp, index, "has completed, and still needs its initiator's progress");
            poll(target_);
        }
    }

    // A copy, since an adapter may be writing.
    [[nodiscard]] Bytes in_region(size_t at, size_t size) const {
        return contents_of(flushed(memory_).subspan(at, size));
    }

    // Each byte must be the transfer's own, or that of a later one.
    [[nodiscard]] bool is_in_region(size_t index) const {
        const Transfer& transfer = transfers_[index];
        std::vector<const Transfer*> writers;
        for (size_t i = index; i < posted_; ++i)
            if (transfers_[i].writes() && transfer.conflicts_with(transfers_[i]))
                writers.push_back(&transfers_[i]);
        return is_written_by(writers, transfer.offset, transfer.size);
    }

    [[nodiscard]] bool is_written_by(const std::vector<const Transfer*>& writers, size_t at,
                                     size_t size) const {
        const Bytes found = in_region(at, size);
        for (const Transfer* writer : writers) {
            const bool covers = writer->offset <= at && at + size <= writer->offset + writer->size;
            if (covers && std::memcmp(found.data(), &writer->after[at - writer->offset], size) == 0)
                return true;
        }
        return size > 1 && is_written_by(writers, at, size / 2) &&
               is_written_by(writers, at + size / 2, size - size / 2);
    }

    void check_end() {
        for (uint64_t stream = 0; stream < kStreams; ++stream) post_receives(stream);
        for (size_t i = 0; i < posted_; ++i) {
            const Transfer& transfer = transfers_[i];
            wait(initiator_, [&] { return records_[i].completed_at || !transfer.has(FI_COMPLETION); });
            wait(target_, [&] { return records_[i].has_target_entry || !transfer.has_target_entry(); });
            if (!transfer.has(FI_COMPLETION)) check_result(i);
        }
        while (poll(initiator_) || poll(target_)) continue;
        require(contents_of(flushed(memory_)) == program_.region_after,
                "the region ends as if the transfers had run one by one");
    }

    // These outlive the endpoints, which may still be using them after a failure.
    Program program_;
    std::vector<Record> records_;
    Payload memory_;

    Pair pair_;
    Node& initiator_;
    Node& target_;
    fi_addr_t to_target_;
    Region region_;
    Contract contract_;
    const Transfers& transfers_ = program_.transfers;
    size_t posted_ = 0;
};

} // namespace

void run_program(const Setup& setup, const Recipe& recipe) {
    // Otherwise the service thread would do the work of a side that is meant to stand still.
    const Setting standby("FI_IBX_PROGRESS_INTERVAL", "600s");
    Run run(setup, recipe);
    try {
        run.run();
    } catch (const std::exception& broken) {
        throw std::runtime_error(broken.what() + ("\nThe last transfers were:" + run.last_transfers()));
    }
}

} // namespace ibx::test::order
