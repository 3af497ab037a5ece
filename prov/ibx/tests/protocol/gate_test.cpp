// What somebody gains who has seen a handshake, or answers in another's place.

#include "session/setup/gate.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace ibx {
namespace {

using Greeting = std::vector<std::byte>;

constexpr char kKeyText[] = "the key of this job";
constexpr Token kToken{0x1234'5678'9abc};
const AuthKey kKey(std::as_bytes(std::span(kKeyText)));

struct StagedRequest final : Request {
    StagedRequest(Greeting what, Greeting& place_for_answer)
        : asked(std::move(what)), answer(place_for_answer) {}
    LinkKind kind() const override { return LinkKind::verbs; }
    Bytes greeting() const override { return asked; }
    Address local_address() const override { return {}; }
    Address remote_address() const override { return {}; }
    void reject(Bytes greeting) noexcept override { answer.assign(greeting.begin(), greeting.end()); }

    Greeting asked;
    Greeting& answer;
};

Hello request() {
    Hello hello;
    hello.incarnation = 77;
    hello.name = Address(AF_INET, {192, 0, 2, 1}, 7).with_token(kToken);
    return hello;
}

// A welcome if it was let in.
Hello answer_of(Gate& gate, const Greeting& greeting) {
    Greeting answer;
    if (!gate.screen(std::make_unique<StagedRequest>(greeting, answer))) return Hello::decode(answer);
    Hello welcome;
    welcome.kind = Hello::Kind::welcome;
    return welcome;
}

TEST(Gate, AHelloHoldsNoSecret) {
    const Greeting greeting = request().encode({kKey, kToken, request().id()});
    for (const Bytes secret :
         {Bytes(std::as_bytes(std::span(kKeyText))), Bytes(std::as_bytes(std::span(kKey.digest()))),
          Bytes(std::as_bytes(std::span(&kToken, 1)))}) {
        EXPECT_EQ(std::search(greeting.begin(), greeting.end(), secret.begin(), secret.begin() + 4),
                  greeting.end());
    }
}

TEST(Gate, NoBitOfAProvenRequestCanBeChanged) {
    Gate gate(false, kKey);
    gate.set_token(kToken, true);
    const Greeting greeting = request().encode({kKey, kToken, request().id()});
    ASSERT_EQ(answer_of(gate, greeting).kind, Hello::Kind::welcome);
    for (size_t bit = 0; bit < 8 * greeting.size(); ++bit) {
        Greeting changed = greeting;
        changed[bit / 8] ^= std::byte{1} << bit % 8;
        EXPECT_NE(answer_of(gate, changed).kind, Hello::Kind::welcome) << bit;
    }
}

TEST(Gate, AProofOfAKeyIsNoUseAtALaterEndpoint) {
    Gate earlier(false, kKey), later(false, kKey);
    const Hello challenge = answer_of(earlier, request().encode({kKey, Token::none, request().id()}));
    ASSERT_EQ(challenge.kind, Hello::Kind::challenge);
    const Greeting kept = request().encode({kKey, Token::none, request().id(), challenge.challenge});
    EXPECT_EQ(answer_of(earlier, kept).kind, Hello::Kind::welcome);
    EXPECT_EQ(answer_of(later, kept).kind, Hello::Kind::unauthorized);
}

TEST(Gate, AnAnswerProvesItselfForOneRequestOnly) {
    Hello welcome = request();
    welcome.kind = Hello::Kind::welcome;
    const Credentials asked{{}, kToken, 1};
    const auto passes = [&](const Greeting& answer) { return Hello::decode(answer).verify(answer, asked); };
    EXPECT_TRUE(passes(welcome.encode(asked)));
    EXPECT_FALSE(passes(welcome.encode()));
    EXPECT_FALSE(passes(welcome.encode({{}, Token{5}, 1})));
    EXPECT_FALSE(passes(welcome.encode({{}, kToken, 2})));
}

} // namespace
} // namespace ibx
