#pragma once

#include "link/datagram/datagram_link.h"
#include "link/rails/adapters.h"
#include "support/log.h"

// One worker's use of one adapter port: its queues, which open when first needed and again after a failure,
// its health, and the log lines about that.
namespace ibx::rails {

// Keeps traffic off a path that has failed again soon after its repair, for longer each time.
class Rest {
public:
    void on_lost(TimePoint now);
    void on_repaired(TimePoint now) { until_ = now + span_; }
    bool is_over(TimePoint now) const { return now >= until_; }

private:
    TimePoint until_{};
    Duration span_{};
};

// Whoever has the events of a queue pair. Its `owner` points to this.
class QpOwner {
public:
    virtual void on_event(const LinkEvent& event) noexcept = 0;

protected:
    ~QpOwner() = default;
};

class Rail : public Hook<> {
public:
    Rail(size_t index, Adapters& adapters, const Settings& settings, verbs::Frontend& frontend,
         datagram::Keeper& keeper);
    ~Rail();

    // Opens the link if need be. Throws Failure.
    verbs::VerbsLink& open();
    verbs::VerbsLink* link() const { return link_.get(); }
    verbs::Adapter& adapter() const { return *link_->resources().adapter; } // while the link is open
    // The same for its datagrams, but null if they cannot be had. A job that stays within its bound on
    // connections never opens them.
    datagram::DatagramLink* open_datagrams() noexcept;
    datagram::DatagramLink* datagrams() const { return datagrams_.get(); }

    void arm() noexcept; // also a link that opens later

    // Follows the port and the link. Says whether is_out() or is_usable() has changed.
    bool tend(TimePoint now) noexcept;
    TimePoint next_look() const { return link_ || !is_out() ? kNever : reopen_at_; }
    // Frees a failed link once nothing uses it. No batch of its events may be in hand.
    bool free_if_failed() noexcept;

    bool is_out() const { return !outage_.empty(); }
    const std::string& outage() const { return outage_; }
    bool is_usable() const { return !is_out() && !resting_; }
    // The cable's other end may then still be down, and the first probes be lost.
    bool is_just_back(TimePoint now) const { return now < just_back_until_; }

    // The rail counts as lost from the first call of the one until as many of the other. That gives one log
    // line each way, for all of the process's domains together.
    void add_trouble(const auto&... cause) noexcept {
        if (begin_trouble()) log::error("rail ", name_, " is lost: ", cause...);
    }
    void end_trouble(bool repaired) noexcept;

    void report(Statistics& statistics) const;
    std::string describe() const;

    const size_t index;
    const Port& port;
    bool native = false;          // the application's keys are valid here as they are
    bool datagrams_first = false; // in the last poll
    unsigned carriers = 0;        // lanes here that carry frames
    uint64_t resends = 0;

private:
    bool begin_trouble() noexcept;
    void set_outage(const char* cause, TimePoint now) noexcept;
    uint64_t bytes() const;
    const char* health() const;

    Adapters& adapters_;
    const Settings& settings_;
    verbs::Frontend& frontend_;
    datagram::Keeper& keeper_;
    const std::string name_;
    std::unique_ptr<verbs::VerbsLink> link_;
    datagram::Counts datagram_counts_{};
    std::unique_ptr<datagram::DatagramLink> datagrams_; // needs `link_`
    TimePoint reopen_datagrams_at_{};
    std::string outage_; // why it can carry nothing now
    Rest rest_;
    TimePoint just_back_until_{};
    TimePoint reopen_at_{};
    Duration reopen_pause_{};
    unsigned troubles_ = 0;
    bool may_have_sleeper_ = false;
    bool resting_ = false;
    bool was_up_; // a port that has never been up is not lost
    bool own_trouble_ = false;
    uint64_t losses_ = 0;
    uint64_t earlier_bytes_ = 0; // of links that have failed
};

} // namespace ibx::rails
