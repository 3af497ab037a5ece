#include "session/setup/gate.h"

#include "support/failure.h"

namespace ibx {

std::optional<Caller> Gate::screen(std::unique_ptr<Request> request) try {
    if (request->greeting().size() == sizeof kPing) {
        reject(*request, Hello::Kind::refused);
        return std::nullopt;
    }
    Hello hello = Hello::decode(request->greeting());
    if (hello.kind != Hello::Kind::request) fail(EPROTO, "its hello is no request");
    if (hello.connected_endpoint != connected_endpoint_) fail(EPROTO, kOtherEndpointType);

    const bool same_user = request->is_local();
    if (demands_token_ && !same_user && !hello.proves_token) {
        fail(FI_EACCES,
             "it lacks the token in this endpoint's name; give it the name as fi_getname wrote it, or choose "
             "a port");
    }
    if (hello.proves_key != bool(key_)) {
        fail(FI_EACCES,
             key_ ? "it has no authorization key" : "it has an authorization key and this endpoint has none",
             "; use the same key, or FI_IBX_JOB_KEY, on both sides");
    }
    // A key outlasts an endpoint, so whoever held this port before could replay a proof that it received.
    // Without a token to prevent that, the proof must include this endpoint's random challenge.
    const bool challenges = key_ && !demands_token_ && !same_user;
    if (challenges && !hello.meets_challenge) {
        reject(*request, Hello::Kind::challenge);
        return std::nullopt;
    }
    const Credentials credentials{key_, hello.proves_token ? token_ : Token::none, hello.id(),
                                  challenges ? challenge_ : 0};
    if (hello.verify(request->greeting(), credentials))
        return Caller{std::move(request), std::move(hello), credentials};
    if (!hello.proves_token)
        fail(FI_EACCES,
             "it has another authorization key; use the same key, or FI_IBX_JOB_KEY, on both sides");
    if (demands_token_)
        fail(FI_EACCES,
             "it has another authorization key, or the name of an earlier endpoint at this address");
    reject(*request, Hello::Kind::no_token);
    return std::nullopt;
} catch (const Failure& failure) {
    log.error("refused a connection from ", request->remote_address(), ": ", failure.what());
    reject(*request, failure.code() == FI_EACCES ? Hello::Kind::unauthorized : Hello::Kind::refused);
    return std::nullopt;
}

void Gate::reject(Request& request, Hello::Kind kind) const {
    const Hello answer{.kind = kind, .connected_endpoint = connected_endpoint_, .challenge = challenge_};
    request.reject(answer.encode());
}

} // namespace ibx
