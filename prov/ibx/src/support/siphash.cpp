#include "support/siphash.h"

#include <bit>

namespace ibx {
namespace {

struct SipState {
    void rounds(int count) {
        for (; count > 0; --count) {
            v0 += v1;
            v2 += v3;
            v1 = std::rotl(v1, 13) ^ v0;
            v3 = std::rotl(v3, 16) ^ v2;
            v0 = std::rotl(v0, 32) + v3;
            v2 += v1;
            v1 = std::rotl(v1, 17) ^ v2;
            v3 = std::rotl(v3, 21) ^ v0;
            v2 = std::rotl(v2, 32);
        }
    }

    void absorb(uint64_t word) {
        v3 ^= word;
        rounds(2);
        v0 ^= word;
    }

    uint64_t v0, v1, v2, v3;
};

uint64_t little_endian_word(std::span<const std::byte> bytes) {
    uint64_t word = 0;
    for (size_t i = 0; i < bytes.size(); ++i) word |= std::to_integer<uint64_t>(bytes[i]) << 8 * i;
    return word;
}

} // namespace

uint64_t siphash(const SipKey& key, std::span<const std::byte> message) noexcept {
    SipState state{key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d, key[0] ^ 0x6c7967656e657261,
                   key[1] ^ 0x7465646279746573};
    const uint64_t length = message.size();
    for (; message.size() >= 8; message = message.subspan(8))
        state.absorb(little_endian_word(message.first(8)));
    state.absorb(little_endian_word(message) | length << 56);
    state.v2 ^= 0xff;
    state.rounds(4);
    return state.v0 ^ state.v1 ^ state.v2 ^ state.v3;
}

} // namespace ibx
