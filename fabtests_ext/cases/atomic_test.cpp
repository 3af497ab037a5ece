// Atomics, against a model written from fi_atomic(3).
#include "cases/common.h"

#include <algorithm>
#include <array>
#include <complex>
#include <random>

namespace ibx::test {
namespace {

using Wide = unsigned __int128;

template <class T>
constexpr bool kIsComplex = requires(T value) {
    value.imag();
};
template <class T>
constexpr bool kIsInteger = !kIsComplex<T> && !std::is_floating_point_v<T>;

// What the target becomes, or nothing if the operation has no meaning for the type.
template <class T>
std::optional<T> model(fi_op op, T target, T operand, T compare) {
    const bool target_set = target != T(0);
    const bool operand_set = operand != T(0);
    if constexpr (kIsInteger<T>) {
        if (op == FI_SUM) return T(Wide(target) + Wide(operand));
        if (op == FI_PROD) return T(Wide(target) * Wide(operand));
        if (op == FI_BOR) return T(target | operand);
        if (op == FI_BAND) return T(target & operand);
        if (op == FI_BXOR) return T(target ^ operand);
        if (op == FI_MSWAP) return T((operand & compare) | (target & ~compare));
    } else {
        if (op == FI_SUM) return target + operand;
        if (op == FI_PROD) return target * operand;
    }
    if constexpr (!kIsComplex<T>) {
        if (op == FI_MIN) return operand < target ? operand : target;
        if (op == FI_MAX) return operand > target ? operand : target;
        if (op == FI_CSWAP_LE) return compare <= target ? operand : target;
        if (op == FI_CSWAP_LT) return compare < target ? operand : target;
        if (op == FI_CSWAP_GE) return compare >= target ? operand : target;
        if (op == FI_CSWAP_GT) return compare > target ? operand : target;
    }
    if (op == FI_LOR) return T(target_set || operand_set);
    if (op == FI_LAND) return T(target_set && operand_set);
    if (op == FI_LXOR) return T(target_set != operand_set);
    if (op == FI_ATOMIC_READ) return target;
    if (op == FI_ATOMIC_WRITE) return operand;
    if (op == FI_CSWAP) return compare == target ? operand : target;
    if (op == FI_CSWAP_NE) return compare != target ? operand : target;
    return std::nullopt;
}

// Mostly values near zero, so that equal ones and false ones are common.
template <class T>
T draw(std::mt19937_64& random) {
    const auto small = [&] { return int(random() % 4) - 1; };
    if constexpr (kIsComplex<T>)
        return T(small(), small() == 2 ? 1 : 0);
    else if constexpr (kIsInteger<T>)
        return random() % 3 == 0 ? T(Wide(random()) << 64 | random()) : T(small());
    else
        return T(small()) / 2;
}

enum class Kind { kPlain, kFetch, kCompare };

bool belongs_to(Kind kind, fi_op op) {
    if (op >= FI_CSWAP) return kind == Kind::kCompare;
    return kind == Kind::kFetch || (kind == Kind::kPlain && op != FI_ATOMIC_READ);
}

struct Request {
    Kind kind;
    fi_datatype type;
    fi_op op;
    size_t count;
    Remote target;
    const void* operands;
    const void* compares = nullptr;
    void* results = nullptr;

    long post(Node& node, fi_addr_t to, Operation context) const {
        const auto [address, key] = target;
        const auto describe = [&](const void* array) {
            return node.descriptor({static_cast<const uint8_t*>(array), array != nullptr ? 1U : 0U});
        };
        if (kind == Kind::kPlain)
            return fi_atomic(node.ep(), operands, count, describe(operands), to, address, key, type, op,
                             context);
        if (kind == Kind::kFetch)
            return fi_fetch_atomic(node.ep(), operands, count, describe(operands), results, describe(results),
                                   to, address, key, type, op, context);
        return fi_compare_atomic(node.ep(), operands, count, describe(operands), compares, describe(compares),
                                 results, describe(results), to, address, key, type, op, context);
    }

    // The error of the call or of its entry, as a positive number.
    int run(Node& node, fi_addr_t to) const {
        Operation context = node.operation();
        const long result = retry([&] { return post(node, to, context); });
        return result != 0 ? int(-result) : node.outcome(context).err;
    }
};

// Checks that both ways of asking agree. Returns the largest count, or 0 if the operation is refused.
size_t advertised_count(Node& node, Kind kind, fi_datatype type, fi_op op, size_t element_size) {
    const auto valid = kind == Kind::kPlain   ? fi_atomicvalid
                       : kind == Kind::kFetch ? fi_fetch_atomicvalid
                                              : fi_compare_atomicvalid;
    const uint64_t flags = kind == Kind::kPlain   ? 0
                           : kind == Kind::kFetch ? FI_FETCH_ATOMIC
                                                  : FI_COMPARE_ATOMIC;
    size_t count = 0;
    fi_atomic_attr attributes{};
    const int result = valid(node.ep(), type, op, &count);
    EXPECT_EQ(fi_query_atomic(node.domain->domain.get(), type, op, &attributes, flags), result);
    if (result != 0) {
        EXPECT_EQ(result, -FI_EOPNOTSUPP);
        return 0;
    }
    EXPECT_EQ(attributes.count, count);
    EXPECT_EQ(attributes.size, element_size);
    return count;
}

constexpr size_t kMostBytes = 2048;

struct Atomics : testing::Test {
    template <class T>
    void try_one(Kind kind, fi_datatype type, fi_op op) {
        const size_t count = advertised_count(pair.a, kind, type, op, sizeof(T));
        const bool defined = belongs_to(kind, op) && model(op, T(0), T(0), T(0)).has_value();
        require((count > 0) == defined, "exactly the defined operations are advertised");

        constexpr size_t kRoom = kMostBytes / sizeof(T) + 1;
        T before[kRoom], target[kRoom], operands[kRoom], compares[kRoom], results[kRoom]{};
        for (size_t index = 0; index < kRoom; ++index) {
            before[index] = draw<T>(random);
            operands[index] = draw<T>(random);
            compares[index] = draw<T>(random);
        }
        overwrite(memory, bytes_of(before));
        overwrite(placed_operands, bytes_of(operands));
        overwrite(placed_compares, bytes_of(compares));
        overwrite(placed_results, bytes_of(results));
        const Request request{kind,
                              type,
                              op,
                              defined ? count : 1,
                              region.remote,
                              placed_operands.data(),
                              placed_compares.data(),
                              placed_results.data()};
        require(request.run(pair.a, pair.to_b) == (defined ? 0 : FI_EOPNOTSUPP),
                "the call does as advertised");
        overwrite(bytes_of(target), contents_of(View(memory).first(sizeof target)));
        overwrite(bytes_of(results), contents_of(View(placed_results).first(sizeof results)));
        for (size_t index = 0; index < kRoom; ++index) {
            const T expected = index < count
                                   ? model(op, before[index], operands[index], compares[index]).value()
                                   : before[index];
            require(target[index] == expected, "the target is as the model says");
            require(results[index] == (index < count && kind != Kind::kPlain ? before[index] : T(0)),
                    "the result is the target's earlier value");
        }
    }

    template <class T>
    void try_type(fi_datatype type) {
        for (int op = FI_MIN; op <= FI_MSWAP; ++op)
            for (const Kind kind : {Kind::kPlain, Kind::kFetch, Kind::kCompare})
                EXPECT_NO_THROW(try_one<T>(kind, type, fi_op(op)))
                    << "type " << type << ", op " << op << ", kind " << int(kind);
    }

    Payload memory{Bytes(kMostBytes + 32), Use::sink};
    Payload placed_operands{memory.size(), 1}, placed_compares{memory.size(), 1},
        placed_results{memory.size()};
    Pair pair{{.tx_flags = FI_DELIVERY_COMPLETE}};
    Region region = pair.b.expose(memory);
    std::mt19937_64 random{1};
};

TEST_F(Atomics, EveryTypeAndOperationAgreesWithTheModel) {
    try_type<int8_t>(FI_INT8);
    try_type<uint8_t>(FI_UINT8);
    try_type<int16_t>(FI_INT16);
    try_type<uint16_t>(FI_UINT16);
    try_type<int32_t>(FI_INT32);
    try_type<uint32_t>(FI_UINT32);
    try_type<int64_t>(FI_INT64);
    try_type<uint64_t>(FI_UINT64);
    try_type<__int128>(FI_INT128);
    try_type<Wide>(FI_UINT128);
    try_type<float>(FI_FLOAT);
    try_type<double>(FI_DOUBLE);
    try_type<long double>(FI_LONG_DOUBLE);
    try_type<std::complex<float>>(FI_FLOAT_COMPLEX);
    try_type<std::complex<double>>(FI_DOUBLE_COMPLEX);
    try_type<std::complex<long double>>(FI_LONG_DOUBLE_COMPLEX);
}

TEST_F(Atomics, TakeIovecsForEveryArray) {
    using Four = std::array<uint32_t, 4>;
    const auto target = [&] {
        Four values{};
        overwrite(bytes_of(values), contents_of(View(memory).first(sizeof values)));
        return values;
    };
    Four operands{1, 2, 3, 4};
    Four compares{2, 0, 0, 8};
    Four results{};
    const fi_ioc operand_pieces[] = {{&operands[0], 1}, {&operands[1], 3}};
    const fi_ioc compare_pieces[] = {{&compares[0], 2}, {&compares[2], 2}};
    fi_ioc result_pieces[] = {{&results[0], 3}, {&results[3], 1}};
    fid_ep* ep = pair.a.ep();
    const uint64_t address = region.remote.address;
    const uint64_t key = region.remote.key;
    const auto run = [&](const std::function<long()>& call) {
        post(call);
        return pair.a.finish(nullptr).flags;
    };

    EXPECT_EQ(run([&] {
                  return fi_atomicv(ep, operand_pieces, nullptr, 2, pair.to_b, address, key, FI_UINT32,
                                    FI_SUM, nullptr);
              }),
              FI_ATOMIC | FI_WRITE);
    EXPECT_EQ(run([&] {
                  return fi_fetch_atomicv(ep, operand_pieces, nullptr, 2, result_pieces, nullptr, 2,
                                          pair.to_b, address, key, FI_UINT32, FI_SUM, nullptr);
              }),
              FI_ATOMIC | FI_READ);
    EXPECT_EQ(results, (Four{1, 2, 3, 4}));
    run([&] {
        return fi_compare_atomicv(ep, operand_pieces, nullptr, 2, compare_pieces, nullptr, 2, result_pieces,
                                  nullptr, 2, pair.to_b, address, key, FI_UINT32, FI_CSWAP, nullptr);
    });
    EXPECT_EQ(results, (Four{2, 4, 6, 8}));
    EXPECT_EQ(target(), (Four{1, 4, 6, 4}));

    // The two halves of the target, swapped.
    const fi_rma_ioc ranges[] = {{address + 8, 2, key}, {address, 2, key}};
    fi_msg_atomic request{operand_pieces, nullptr,         2,       pair.to_b, ranges, 2,
                          FI_UINT32,      FI_ATOMIC_WRITE, nullptr, 0};
    run([&] { return fi_atomicmsg(ep, &request, FI_DELIVERY_COMPLETE); });
    EXPECT_EQ(target(), (Four{3, 4, 1, 2}));
    request.op = FI_PROD;
    run([&] { return fi_fetch_atomicmsg(ep, &request, result_pieces, nullptr, 2, FI_INJECT); });
    EXPECT_EQ(target(), (Four{9, 16, 1, 4}));
    request.op = FI_CSWAP_GT;
    run([&] {
        return fi_compare_atomicmsg(ep, &request, compare_pieces, nullptr, 2, result_pieces, nullptr, 2, 0);
    });
    EXPECT_EQ(results, (Four{1, 4, 9, 16}));
}

TEST_F(Atomics, AreOrderedAmongThemselves) {
    const auto [address, key] = region.remote;
    const size_t count = scaled(100, 500, 500);
    std::vector<uint64_t> seen(count);
    for (uint64_t value = 0; value < count; ++value) {
        post([&, address = address, key = key] {
            return fi_inject_atomic(pair.a.ep(), &value, 1, pair.to_b, address, key, FI_UINT64,
                                    FI_ATOMIC_WRITE);
        });
        const Request read{Kind::kFetch,  FI_UINT64, FI_ATOMIC_READ, 1,
                           region.remote, nullptr,   nullptr,        &seen[value]};
        post([&] { return read.post(pair.a, pair.to_b, &seen[value]); });
    }
    for (uint64_t value = 0; value < count; ++value) {
        pair.a.finish(&seen[value]);
        ASSERT_EQ(seen[value], value);
    }
}

TEST_F(Atomics, BadInputGetsAnErrorAndChangesNothing) {
    const Bytes ones(kMostBytes + 8, 1);
    uint64_t result = 0;
    const Region read_only = pair.b.expose(memory, FI_REMOTE_READ);
    const Region write_only = pair.b.expose(memory, FI_REMOTE_WRITE);
    const auto sum = [&](Remote target, size_t count, Kind kind = Kind::kPlain) {
        return Request{kind, FI_UINT64, FI_SUM, count, target, ones.data(), nullptr, &result}.run(pair.a,
                                                                                                  pair.to_b);
    };
    EXPECT_EQ(sum(region.remote, kMostBytes / 8 + 1), FI_EMSGSIZE);
    EXPECT_EQ(sum(region.remote, SIZE_MAX / 8 + 2), FI_EMSGSIZE);
    const Request unknown{Kind::kPlain, FI_UINT64, fi_op(FI_MSWAP + 5), 1, region.remote, ones.data()};
    EXPECT_EQ(unknown.run(pair.a, pair.to_b), FI_EOPNOTSUPP);
    EXPECT_NE(sum(region.remote + (memory.size() - 8), 2), 0);
    EXPECT_NE(sum({region.remote.address, region.remote.key ^ 0x5500'0000'0000}, 1), 0);
    EXPECT_NE(sum(read_only.remote, 1), 0);
    EXPECT_NE(sum(write_only.remote, 1, Kind::kFetch), 0);

    // One bad range spoils the whole operation.
    const fi_ioc operands{const_cast<uint8_t*>(ones.data()), 2};
    const fi_rma_ioc ranges[] = {{region.remote.address, 1, region.remote.key},
                                 {region.remote.address, 1, read_only.remote.key}};
    fi_msg_atomic request{&operands, nullptr, 1, pair.to_b, ranges, 2, FI_UINT64, FI_SUM, &result, 0};
    post([&] { return fi_atomicmsg(pair.a.ep(), &request, FI_DELIVERY_COMPLETE); });
    EXPECT_NE(pair.a.outcome(&result).err, 0);
    request.rma_iov_count = 1;
    EXPECT_EQ(fi_atomicmsg(pair.a.ep(), &request, 0), -FI_EINVAL);

    EXPECT_EQ(contents_of(memory), Bytes(memory.size()));
    EXPECT_EQ(sum(region.remote, 1), 0);
}

// The initiators are the target itself, a peer on the link under test and one on the nearest link.
TEST(AtomicsInThreads, AreAtomicAcrossLinksAndEndpoints) {
    Node on_chosen_link;
    const Setting link("FI_IBX_LINK", variable("FI_IBX_LINK") == "proxy" ? "proxy" : "auto");
    Node on_nearest_link;
    const Options shared{.threading = FI_THREAD_SAFE, .progress = FI_PROGRESS_AUTO};
    Node target(shared);
    const Node second_door(target.domain, shared);
    Payload total(Bytes(sizeof(long double)), Use::sink);
    const Region region = target.expose(total);

    const size_t each = scaled(100, 300, 20000);
    Node* const initiators[] = {&target, &on_chosen_link, &on_nearest_link};
    std::vector<long double> tickets(3 * each);
    in_threads(3, [&](size_t index) {
        Node& node = *initiators[index];
        const Driven driven(node.cq.get());
        const fi_addr_t doors[] = {node.insert(target.name()), node.insert(second_door.name())};
        const long double one = 1;
        for (size_t turn = 0; turn < each; ++turn) {
            const Request add{Kind::kFetch,  FI_LONG_DOUBLE, FI_SUM,  1,
                              region.remote, &one,           nullptr, &tickets[index * each + turn]};
            post([&] { return add.post(node, doors[turn % 2], nullptr); });
        }
        for (size_t turn = 0; turn < each; ++turn) node.finish(nullptr);
    });
    std::sort(tickets.begin(), tickets.end());
    for (size_t index = 0; index < tickets.size(); ++index) ASSERT_EQ(tickets[index], index);
    EXPECT_EQ(on_chosen_link.statistic("verbs_frames") + on_chosen_link.statistic("proxy_frames") > 0,
              on_chosen_link.statistic("shm_frames") == 0);
}

TEST(TaggedAtomics, AreRefusedAndTheTagIsNoKey) {
    Pair pair({.mr_mode = kApplicationKeys});
    const Window window(pair.b, 8);
    uint64_t operand = 1;
    uint64_t result = 0;
    const fi_ioc in{&operand, 1};
    fi_ioc fetched{&result, 1};
    const fi_rma_ioc target{0, 1, window.remote.key};
    fi_msg_atomic call{&in, nullptr, 1, pair.to_b, &target, 1, FI_UINT64, FI_SUM, nullptr, 0};
    fid_ep* ep = pair.a.ep();
    EXPECT_EQ(fi_atomicmsg(ep, &call, FI_TAGGED), -FI_EOPNOTSUPP);
    EXPECT_EQ(fi_atomicmsg(ep, &call, FI_READ), -FI_EBADFLAGS);
    EXPECT_EQ(fi_fetch_atomicmsg(ep, &call, &fetched, nullptr, 1, FI_TAGGED), -FI_EOPNOTSUPP);
    call.op = FI_CSWAP_NE;
    EXPECT_EQ(fi_compare_atomicmsg(ep, &call, &in, nullptr, 1, &fetched, nullptr, 1, FI_TAGGED),
              -FI_EOPNOTSUPP);
    pair.warm_up();
    expect_quiet(pair.a);
    EXPECT_TRUE(is_blank(window.bytes));
}

} // namespace
} // namespace ibx::test
