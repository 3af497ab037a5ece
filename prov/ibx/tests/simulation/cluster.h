// The whole-system simulation: a few members, each with a host and a domain, do random things to each
// other while faults strike. A seed decides everything, so a run replays exactly.
#pragma once

#include "simulation/hosts.h"
#include "simulation/ledger.h"

namespace ibx::simulation {

struct Summary {
    uint64_t digest; // of every frame's path and size, every completion, and their times
    size_t operations;
    size_t faults;
};

// Throws, saying what went wrong.
Summary simulate(uint64_t seed);

// One process of the simulated job. Its address and its memory outlast its endpoints.
class Member {
public:
    Member(size_t index, const Hosts& hosts, const char* rails, const Options& options, Ledger& ledger,
           uint64_t& digest);

    void start();
    void stop();
    // Closes its region, and gives the key to one that starts elsewhere.
    void move_region();
    void remove(size_t peer);
    void insert(size_t peer);

    // Each does nothing if the call gives -FI_EAGAIN.
    void send(size_t to, size_t size, uint64_t flags, size_t pieces);
    void receive(size_t from, size_t size);
    void write(Member& target, size_t size, uint64_t flags);
    void read(Member& target, size_t size);
    void add(Member& target);
    void cancel(Record& receive);

    // Takes all completions, and says whether there were any. A member with a wait object sleeps when it
    // finds none, and makes no call until its descriptor is readable.
    bool collect();

    [[nodiscard]] const Node& node() const { return *node_; }
    [[nodiscard]] std::string dump() const { return node_ && node_->endpoint ? node_->dump() : "stopped\n"; }
    [[nodiscard]] uint64_t counter() const;
    // How many writes its remote counter has counted since the last call.
    uint64_t take_counted_writes();

private:
    Record& open(Record::Kind kind, size_t peer, size_t size, uint64_t flags = 0);
    void posted(long result);
    void expose();
    Buffer take_memory(size_t size);
    [[nodiscard]] Remote remote(Buffer place) const;
    [[nodiscard]] Address address_of(size_t member) const;

    size_t index_;
    const Hosts& hosts_;
    const char* rails_;
    Options options_;
    Ledger& ledger_;
    uint64_t& digest_;
    Mapping pages_; // so that its place in a page is the same in every run
    Buffer memory_; // all but the first of them
    bool region_has_first_page_ = false;
    size_t memory_used_;
    size_t exposed_used_;
    size_t incarnation_ = 0;
    std::vector<fi_addr_t> peers_;
    std::optional<Node> node_;
    Region region_;
    int wait_fd_ = -1;
    bool asleep_ = false;
};

constexpr size_t kSmallestStriped = 256 * kKiB;
constexpr size_t kLargestMessage = 320 * kKiB;

inline void mix(uint64_t& digest, uint64_t value) { digest = (digest ^ value) * 0x100000001b3; }

} // namespace ibx::simulation
