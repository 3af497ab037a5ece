#include "link/port_choice.h"
#include "link/rails/dormant_channel.h"
#include "link/rails/gpu_rails.h"
#include "link/rails/rail_choice.h"
#include "link/verbs/ports.h"
#include "support/failure.h"

// The verbs Driver, Device and Link as the layers above see them. A link owns one worker's rails, and the
// channels that run over them. It passes the events of each queue pair to its lane, and takes the requests
// for further lanes.
namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTickWithChoice = 250ms; // a silent cut is found in four of them
constexpr Duration kTick = 1s;
constexpr Duration kDiallingPassInterval = 2ms;
constexpr int kPollsPerQuietPoll = 16;
constexpr int kJoinsPerCall = 64;

class RailsLink final : public Link, verbs::Frontend, datagram::Keeper {
public:
    RailsLink(std::shared_ptr<Adapters> adapters, const Settings& settings)
        : shared_(std::move(adapters), settings, *this, *this) {
        wake_set.add(shared_.wake_event.fd());
        service_set.add(shared_.service_event.fd());
        shared_.rails.front().open();
    }

    ~RailsLink() override {
        for (Channel& channel : shared_.alive) channel.close();
        delete_all(shared_.closed);
    }

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override {
        verbs::require_within_reach(remote);
        listen_for_joins(remote.family());
        const Address source =
            local.family() == remote.family() ? local : Address::any(remote.family()).with_port(local.port());
        std::unique_ptr<Channel, ConnectionCloser> channel(new Channel(shared_, source));
        channel->connect(remote, greeting);
        return channel;
    }

    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        if (request->kind() != LinkKind::verbs) fail(FI_EINVAL, "the request did not come through verbs");
        auto& call = static_cast<verbs::VerbsRequest&>(*request);
        listen_for_joins(call.local_address().family());
        std::unique_ptr<Channel, ConnectionCloser> channel(new Channel(shared_, call.local_address()));
        channel->accept(call, rail_of(call), greeting);
        return channel;
    }

    bool redirect(Request& request) noexcept override {
        auto& call = static_cast<verbs::VerbsRequest&>(request);
        return Channel::redirect(shared_, rail_of(call), call, nullptr);
    }

    // With one rail in use, this is that rail's own poll. So it is for most polls while the others are quiet.
    std::span<const LinkEvent> poll() noexcept override {
        if (--shared_.quick_polls_left < 0) [[unlikely]]
            return poll_otherwise();
        return busiest_->poll();
    }

    void arm() noexcept override {
        shared_.wake_event.arm();
        for (Rail& rail : shared_.rails) rail.arm();
        shared_.poll_all_soon();
    }

    int wake_fd() const override { return wake_set.fd(); }

    TimePoint service(TimePoint now) noexcept override {
        shared_.service_event.clear();
        shared_.poll_all_soon();
        shared_.adapters->cache().service();
        TimePoint next = kNever;
        bool rails_changed = false;
        for (Rail& rail : shared_.rails) {
            if (rail.link()) next = std::min(next, rail.link()->service(now));
            rails_changed |= rail.tend(now);
            if (rail.datagrams()) next = std::min(next, rail.datagrams()->service(now));
        }
        for (const auto& listener : join_listeners_) {
            if (listener) answer_joins(*listener);
        }
        const Duration period =
            std::min<Duration>(shared_.hosts.with_choice.empty() ? kTick : kTickWithChoice,
                               std::max<Duration>(shared_.settings.peer_timeout / 10, 1ms));
        if (rails_changed || now >= last_tick_ + period) tick(now, period);
        next = std::min(next, continue_dialling(now));
        for (const Rail& rail : shared_.rails) next = std::min(next, rail.next_look());
        const bool ticks = shared_.channels > 0 || !shared_.hosts.with_choice.empty();
        return ticks ? std::min(next, last_tick_ + period) : next;
    }

    int service_fd() const override { return service_set.fd(); }

    void report(Statistics& statistics) const override {
        for (const Rail& rail : shared_.rails) rail.report(statistics);
        shared_.adapters->cache().report(statistics);
        statistics.add("resumes", shared_.resumes);
        statistics.add("connected_peers", shared_.quota.held());
        statistics.add("retired_queue_pairs", shared_.retirements);
        statistics.add("refused_queue_pairs", shared_.quota.refusals);
        statistics.add("replay_bytes", shared_.blocks.bytes_in_use());
    }

    std::string describe() const override {
        std::string text;
        for (const Rail& rail : shared_.rails) text += rail.describe();
        return text;
    }

private:
    // Frames pass as they are, and so do the events of a channel whose transfers all go straight to its
    // carrier.
    std::span<const LinkEvent> review(std::span<LinkEvent> events) noexcept override {
        for (LinkEvent& event : events) {
            if (event.kind != LinkEvent::Kind::frame && !Channel::adopt(event)) [[unlikely]]
                return review_from(events, event);
        }
        return events;
    }

    [[gnu::noinline]] std::span<const LinkEvent> review_from(std::span<LinkEvent> events,
                                                             const LinkEvent& first) noexcept {
        shared_.events.clear();
        for (const LinkEvent& event : events) {
            if (&event < &first || event.kind == LinkEvent::Kind::frame ||
                event.kind == LinkEvent::Kind::woken) {
                shared_.events.add(event.connection, event.kind) = event;
            } else if (event.connection->owner) {
                static_cast<QpOwner*>(event.connection->owner)->on_event(event);
            }
        }
        progress_channels();
        shared_.poll_all_soon();
        if (!shared_.events.empty() || polling_all_) return shared_.events.all();
        // This may free the link that has called, which has nothing left to do but return.
        return poll_all();
    }

    Connection* on_stirred(void* holder) noexcept override try {
        return &static_cast<DormantChannel*>(holder)->stir();
    } catch (const std::bad_alloc&) {
        return nullptr;
    }

    [[gnu::noinline]] std::span<const LinkEvent> poll_otherwise() noexcept {
        if (--shared_.datagram_polls_left < 0) return poll_all();
        return poll_datagrams(*only_datagrams_);
    }

    [[gnu::always_inline]] std::span<const LinkEvent> poll_datagrams(datagram::DatagramLink& link) noexcept {
        const std::span<LinkEvent> events = link.poll();
        for (const LinkEvent& event : events) {
            if (event.kind != LinkEvent::Kind::frame) [[unlikely]]
                return review_from(events, event);
        }
        return events;
    }

    // Gives the first batch that any rail has, starting each time at another. The frames in a batch last only
    // until their rail is polled again.
    [[gnu::noinline]] std::span<const LinkEvent> poll_all() noexcept {
        if (!shared_.closed.empty()) delete_all(shared_.closed);
        std::span<const LinkEvent> events;
        polling_all_ = true;
        do {
            shared_.wants_full_poll = false;
            events = poll_each_rail();
        } while (events.empty() && shared_.wants_full_poll);
        polling_all_ = false;
        // An empty batch must mean that no rail has anything, so a full pass follows one that ended early.
        const bool may_have_more = !events.empty() && (shared_.wants_full_poll || shared_.rails.size() > 1 ||
                                                       !shared_.scheduled.empty());
        shared_.quick_polls_left = may_have_more ? 0 : choose_busiest();
        shared_.datagram_polls_left = !may_have_more && only_datagrams_ ? INT64_MAX : 0;
        return events;
    }

    std::span<const LinkEvent> poll_each_rail() noexcept {
        shared_.events.clear();
        progress_channels(); // first, or a flood of frames would keep them waiting
        if (!shared_.events.empty()) return shared_.events.all();
        for (size_t left = shared_.rails.size(); left > 0; --left) {
            Rail& rail = shared_.rails[next_rail_];
            if (++next_rail_ == shared_.rails.size()) next_rail_ = 0;
            if (rail.free_if_failed()) shared_.service_event.signal();
            if (!rail.link()) continue;
            const std::span<const LinkEvent> events = poll_rail(rail);
            if (events.empty()) continue;
            if (events.front().kind == LinkEvent::Kind::frame) last_frame_on_ = &rail;
            return events;
        }
        return {};
    }

    // Its queue pairs and its datagrams take turns to come first.
    std::span<const LinkEvent> poll_rail(Rail& rail) noexcept {
        datagram::DatagramLink* const datagrams = rail.datagrams();
        if (!datagrams) return rail.link()->poll();
        const bool datagrams_first = rail.datagrams_first = !rail.datagrams_first;
        const std::span<const LinkEvent> events =
            datagrams_first ? poll_datagrams(*datagrams) : rail.link()->poll();
        if (events.empty()) return datagrams_first ? rail.link()->poll() : poll_datagrams(*datagrams);
        shared_.wants_full_poll = true;
        return events;
    }

    // Says for how many polls that rail alone is looked at.
    int64_t choose_busiest() noexcept {
        unsigned in_use = 0, busy = 0, with_datagrams = 0;
        busiest_ = nullptr;
        only_datagrams_ = nullptr;
        for (const Rail& rail : shared_.rails) {
            if (rail.datagrams() && rail.datagrams()->needs_polling()) {
                ++with_datagrams;
                only_datagrams_ = rail.datagrams();
            }
            if (!rail.link() || !rail.link()->needs_polling()) continue;
            ++in_use;
            const bool is_busy = rail.carriers > 0 || &rail == last_frame_on_;
            busy += is_busy;
            if (is_busy || !busiest_) busiest_ = rail.link();
        }
        if (with_datagrams > 1 || in_use > 0) only_datagrams_ = nullptr;
        if (with_datagrams > 0) return 0;
        if (!busiest_) busiest_ = shared_.rails.front().link();
        if (!busiest_ || busy > 1 || shared_.pieces_in_flight > 0) return 0;
        return in_use > 1 ? kPollsPerQuietPoll : INT64_MAX;
    }

    void progress_channels() noexcept {
        while (!shared_.scheduled.empty() && shared_.events.has_room())
            shared_.scheduled.pop_front().progress();
    }

    // When thousands dial at once, those that fall due at about the same time share a turn.
    TimePoint continue_dialling(TimePoint now) noexcept {
        while (Waiter* const waiter = shared_.dialling_later.due(now)) {
            waiter->timer.set(kNever);
            shared_.dialling_now.move_to_back(*waiter);
        }
        shared_.in_service = true;
        while (!shared_.dialling_now.empty()) shared_.dialling_now.pop_front().channel.continue_dialling(now);
        shared_.in_service = false;
        return std::max(shared_.dialling_later.next_due(), now + kDiallingPassInterval);
    }

    // A gap that is longer than a tick is one in which this process was stopped.
    void tick(TimePoint now, Duration period) noexcept {
        const Duration since_last = std::min(now - std::exchange(last_tick_, now), period);
        for (RemoteHost& host : shared_.hosts.with_choice) host.tend(now);
        for (Channel& channel : shared_.alive) channel.tick(now, since_last);
        shared_.quota.tick(now);
        Channel::make_room_in(shared_, 0, now);
        if (now < next_trim_) return;
        next_trim_ = now + kTick;
        shared_.blocks.trim();
    }

    // The wildcard address serves every rail, and outlasts the removal of an adapter.
    void listen_for_joins(sa_family_t family) {
        std::unique_ptr<Listener>& slot = join_listeners_[family == AF_INET6];
        if (slot) return;
        Settings unfiltered = shared_.settings; // a ticket is asked for, and rail_of() takes only the rails
        unfiltered.devices.clear();
        std::unique_ptr<Listener> listener =
            verbs::listen_on(shared_.rails.front().port, Address::any(family), unfiltered);
        listener->watch(service_set, nullptr);
        shared_.join_port(family) = listener->address().port();
        slot = std::move(listener);
    }

    // If no rail has the adapter, the first refuses the request and says why.
    Rail& rail_of(const verbs::VerbsRequest& request) {
        Rails& rails = shared_.rails;
        auto rail = std::ranges::find_if(
            rails, [&](const Rail& any) { return has_address(any.port, request.local_address()); });
        if (rail == rails.end())
            rail = std::ranges::find_if(
                rails, [&](const Rail& any) { return any.port.device == request.adapter(); });
        return rail == rails.end() ? rails.front() : *rail;
    }

    void answer_joins(Listener& listener) noexcept {
        for (int count = 0; count < kJoinsPerCall; ++count) {
            const std::unique_ptr<Request> request = listener.next();
            if (!request) return;
            try {
                answer_join(static_cast<verbs::VerbsRequest&>(*request));
            } catch (const std::exception& caught) {
                if (code_of(caught) == FI_EAGAIN) continue;
                log::warning("cannot accept a further queue pair from ", request->remote_address(), ": ",
                             caught.what());
            }
        }
    }

    void answer_join(verbs::VerbsRequest& request) {
        const std::optional<Join> join = read_as<Join>(request.greeting());
        if (!join) return request.reject(kUnknownChannel);
        for (Channel& channel : shared_.by_ticket[join->id]) {
            if (channel.is_joined_by(*join, request))
                return channel.accept_join(*join, request, rail_of(request));
        }
        for (DormantChannel& dormant : shared_.dormant_by_ticket[join->id]) {
            if (!dormant.is_joined_by(*join, request)) continue;
            Channel& channel = dormant.stir();
            channel.announce_waking();
            return channel.accept_join(*join, request, rail_of(request));
        }
        // The ticket may be in an answer that this side has not read yet.
        if (join->call_port) {
            for (const Channel& channel : shared_.alive) {
                if (channel.is_calling_from(join->call_port)) return;
            }
        }
        request.reject(kUnknownChannel);
    }

    verbs::VerbsLink* busiest_ = nullptr;
    Shared shared_;
    datagram::DatagramLink* only_datagrams_ = nullptr;        // if nothing else is in use
    std::array<std::unique_ptr<Listener>, 2> join_listeners_; // for IPv4 and IPv6
    const Rail* last_frame_on_ = nullptr;
    size_t next_rail_ = 0;
    bool polling_all_ = false;
    TimePoint last_tick_{};
    TimePoint next_trim_{};
};

class VerbsDriver final : public Driver {
public:
    std::vector<Port> ports(const Settings& settings) const override {
        return select_ports(verbs::find_ports(settings), settings.devices);
    }

    Device open(const Port& port, const Settings& settings) const override {
        const auto adapters = std::make_shared<Adapters>(port, settings);
        std::vector<Address> other_rails;
        for (const Port& rail : std::span(adapters->ports()).subspan(1)) {
            for (const sa_family_t family : {AF_INET, AF_INET6}) {
                if (const std::optional<Address> address = rail_address(rail, family))
                    other_rails.push_back(*address);
            }
        }
        return {{.kind = LinkKind::verbs},
                [=] { return std::make_unique<RailsLink>(adapters, settings); },
                &adapters->cache(),
                std::move(other_rails),
                std::make_shared<GpuRails>(adapters, settings)};
    }

    std::unique_ptr<Listener> listen(const Address& address, const Settings& settings) const override {
        return verbs::listen_on(address, settings);
    }

    std::unique_ptr<Listener> listen_through(const Port& port, const Address& address,
                                             const Settings& settings) const override {
        return verbs::listen_on(port, address, settings);
    }
};

} // namespace
} // namespace ibx::rails

const ibx::Driver& ibx::verbs_driver() {
    static constexpr rails::VerbsDriver driver;
    return driver;
}
