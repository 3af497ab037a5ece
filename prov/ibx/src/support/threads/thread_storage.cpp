// The thread-local storage of a library that dlopen loaded is allocated on first use, and the process exits
// if that fails. The first use may be the throw that reports a lack of memory. One initial-exec variable
// makes the loader reserve all of the library's thread-local storage in advance.

namespace ibx {
namespace {

[[gnu::tls_model("initial-exec")]] thread_local volatile char anchor;

[[gnu::constructor]] void touch_anchor() { anchor = 1; }

} // namespace
} // namespace ibx
