// A thread's storage for a library that dlopen loaded is allocated on first use, and the process exits if
// that fails. The first use may be the throw that reports a want of memory. One variable of this model has
// the loader set aside all of the library's storage for every thread beforehand.

namespace ibx {
namespace {

[[gnu::tls_model("initial-exec")]] thread_local volatile char anchor;

[[gnu::constructor]] void touch_anchor() { anchor = 1; }

} // namespace
} // namespace ibx
