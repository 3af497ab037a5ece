// What libfabric's manual promises about the order of one initiator's transfers to one target.
#pragma once

#include "cases/common.h"

namespace ibx::test::order {

// `update`, `fetch` and `compare` are the three forms of atomics. A `store` is made by the target's CPU.
enum class Kind { send, write, read, update, fetch, compare, store };

// As in fi_writemsg, fi_write and fi_inject_write.
enum class Call { with_flags, plain, inject };

struct Transfer {
    Kind kind = Kind::store;
    Call call = Call::with_flags;
    // Those in force, whichever call is made.
    uint64_t flags = 0;
    // Its place in the target's region, where a send's receive buffer lies too.
    size_t offset = 0;
    size_t size = 0;
    size_t pieces = 1;
    fi_op operation = FI_ATOMIC_READ;
    // The sends of a stream all match the same receives. Stream 0 is untagged.
    uint64_t stream = 0;
    // A send whose receive is posted after it, with a buffer outside the region.
    bool unexpected = false;
    // An earlier read, whose buffer is this transfer's source.
    std::optional<size_t> forwards;

    Bytes payload;
    Bytes comparands;
    // Its place in the region, if all transfers take effect one by one.
    Bytes before;
    Bytes after;

    [[nodiscard]] bool has(uint64_t all) const { return (flags & all) == all; }
    [[nodiscard]] bool is_rma() const { return kind == Kind::write || kind == Kind::read; }
    [[nodiscard]] bool is_atomic() const { return kind >= Kind::update && kind <= Kind::compare; }
    [[nodiscard]] bool reads() const { return kind == Kind::read || (is_atomic() && kind != Kind::update); }
    [[nodiscard]] bool writes() const;
    [[nodiscard]] bool has_target_entry() const { return kind == Kind::send || has(FI_REMOTE_CQ_DATA); }
    // They touch the same bytes, and at least one changes them.
    [[nodiscard]] bool conflicts_with(const Transfer& other) const;
    [[nodiscard]] std::string text() const;
};

using Transfers = std::vector<Transfer>;

// What an application can see of a transfer.
enum class Sign { bytes_in_region, completion, target_entry };

// The index of the last fenced transfer up to this one, or 0. All before it are complete when this one
// starts.
size_t last_fence(const Transfers& transfers, size_t index);

class Contract {
public:
    explicit Contract(const fi_info& granted);

    // Whether a granted order has the target take up `earlier` before `later`.
    [[nodiscard]] bool orders_headers(const Transfer& earlier, const Transfer& later) const;
    // Whether the granted orders alone make `later` see or replace what `earlier` does.
    [[nodiscard]] bool orders_data(const Transfer& earlier, const Transfer& later) const;

    // The transfers that must be complete at the target, once this one has given the sign. A complete read
    // has taken its bytes, and a complete send that is unexpected can be found by FI_PEEK.
    [[nodiscard]] std::vector<size_t> implied(const Transfers& transfers, size_t index, Sign sign) const;

private:
    enum Access { kRead, kWrite, kSend };

    static bool makes(const Transfer& transfer, Access access);
    [[nodiscard]] bool grants(const Transfer& earlier, Access first, const Transfer& later,
                              Access second) const;

    uint64_t orders_;
    fi_ep_attr limits_;
};

} // namespace ibx::test::order
