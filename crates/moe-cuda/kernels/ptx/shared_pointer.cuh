// A typed pointer to shared memory.
#pragma once
#include "common/prelude.cuh"

// It is the 32-bit address that PTX takes. A generic pointer would need two registers, and a conversion at each use.
template <class Target> struct SharedPointer {
    uint32 address;

    Target& operator*() const { return *(Target*)__cvta_shared_to_generic(address); }

    // The offset folds to a constant.
    template <class Field, class Struct> SharedPointer<Field> field(Field Struct::* member) const {
        Target& target = **this;
        return {address + (uint32)((char*)&(target.*member) - (char*)&target)};
    }
};

template <class Element, int COUNT> struct SharedPointer<Element[COUNT]> {
    uint32 address;

    SharedPointer<Element> operator[](int index) const { return {address + index * (int)sizeof(Element)}; }
};
