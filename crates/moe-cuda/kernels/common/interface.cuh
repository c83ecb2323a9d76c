// What the assertions use that the host appends to every kernel. They compare its parameters with Rust's.
#pragma once
#include "common/prelude.cuh"

namespace interface {

template <class Left, class Right> constexpr bool IS_SAME = false;
template <class Both> constexpr bool IS_SAME<Both, Both> = true;

template <class Element, int COUNT> using Array = Element[COUNT];

// A type as Rust sees it: an address on the device is a u64 there.
template <class Own> struct InRustOf {
    using Type = Own;
};
template <class Target> struct InRustOf<Target*> {
    using Type = uint64;
};
template <class Element, decltype(sizeof 0) COUNT> struct InRustOf<Element[COUNT]> {
    using Type = typename InRustOf<Element>::Type[COUNT];
};
template <class... Parameters> struct InRustOf<void(Parameters...)> {
    using Type = void(typename InRustOf<Parameters>::Type...);
};
template <class Own> using InRust = typename InRustOf<Own>::Type;

} // namespace interface

// NVRTC has no offsetof.
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)
