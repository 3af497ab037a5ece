#include "link/verbs/wire.h"

#include <algorithm>
#include <cassert>

namespace ibx::verbs {
namespace {

constexpr size_t kWindowOffset = 2;
constexpr size_t kJoinPortOffset = 4;
constexpr unsigned kNativeKeys = 1 << 15; // these two stand beside the window
constexpr unsigned kInsists = 1 << 14;

void store_number(std::byte* to, size_t size, uint64_t number) {
    const uint64_t word = htole64(number);
    std::memcpy(to, &word, size);
}

uint64_t load_number(const std::byte* from, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, from, size);
    return le64toh(word);
}

} // namespace

Scratch Scratch::load(const std::byte* from) {
    return {load_number(from, sizeof address), uint32_t(load_number(from + sizeof address, sizeof key))};
}

void Scratch::store(std::byte* to) const {
    store_number(to, sizeof address, address);
    store_number(to + sizeof address, sizeof key, key);
}

Handshake::Handshake(unsigned window, Bytes greeting, const Preamble& preamble, const Scratch* scratch) {
    greeting = greeting.first(std::min(greeting.size(), kMaxGreeting));
    bytes_[0] = std::byte{kWireVersion};
    bytes_[1] = std::byte(greeting.size());
    store_number(&bytes_[kWindowOffset], 2,
                 window | (preamble.native_keys ? kNativeKeys : 0) | (preamble.insists ? kInsists : 0));
    store_number(&bytes_[kJoinPortOffset], 2, preamble.join_port);
    std::copy(greeting.begin(), greeting.end(), &bytes_[kHeaderSize]);
    size_ = kHeaderSize + greeting.size();
    if (!scratch) return;
    scratch->store(&bytes_[size_]);
    size_ += Scratch::kWireSize;
    assert(preamble.trailer.size() <= Preamble::kMaxTrailer);
    bytes_[size_++] = std::byte(preamble.trailer.size());
    std::ranges::copy(preamble.trailer, bytes_.begin() + size_);
    size_ += preamble.trailer.size();
}

Handshake::Handshake(Bytes private_data) : size_(std::min(private_data.size(), kMaxSize)) {
    std::copy_n(private_data.begin(), size_, bytes_.begin());
}

bool Handshake::well_formed() const {
    return bytes_[0] == std::byte{kWireVersion} && greeting_size() <= kMaxGreeting &&
           kHeaderSize + greeting_size() <= size_;
}

bool Handshake::has_usable_limits() const {
    return well_formed() && window() >= 2 && window() <= kMostCredits;
}

unsigned Handshake::window() const {
    return load_number(&bytes_[kWindowOffset], 2) & ~(kNativeKeys | kInsists);
}

Preamble Handshake::preamble() const {
    const uint64_t flags = load_number(&bytes_[kWindowOffset], 2);
    Preamble preamble{uint16_t(load_number(&bytes_[kJoinPortOffset], 2)), bool(flags & kNativeKeys),
                      bool(flags & kInsists)};
    const size_t start = kHeaderSize + greeting_size() + Scratch::kWireSize + 1;
    if (well_formed() && start <= size_ && size_t(bytes_[start - 1]) <= size_ - start)
        preamble.trailer = {bytes_.data() + start, size_t(bytes_[start - 1])};
    return preamble;
}

Bytes Handshake::greeting() const { return {&bytes_[kHeaderSize], well_formed() ? greeting_size() : 0}; }

std::optional<Scratch> Handshake::scratch() const {
    const size_t offset = kHeaderSize + greeting_size();
    if (!well_formed() || offset + Scratch::kWireSize > size_) return std::nullopt;
    return Scratch::load(&bytes_[offset]);
}

} // namespace ibx::verbs
