//! The types that Rust and the kernels share, each declared once, in Rust.
//!
//! An enum's definition is written for the kernel. A struct has methods in CUDA, so the kernel defines it under the same
//! name, and assertions compare its size and each field's name, type and offset.

use std::collections::BTreeSet;
use std::ffi::c_void;

use cudarc::driver::sys::CUtensorMap;
use moe_core::DType;
use moe_core::internal::ElementType;

/// The CUDA text that one program gets from Rust's declarations.
#[derive(Clone, Default)]
pub(crate) struct Interface {
    /// Definitions, which come before the kernel's source.
    pub(super) enums: BTreeSet<String>,
    /// Checks, which come after it.
    pub(super) assertions: BTreeSet<String>,
}

impl Interface {
    /// Defines the enum `name`, whose `variants` count from zero.
    pub fn define_enum(&mut self, name: &str, variants: impl IntoIterator<Item = String>) {
        self.enums
            .insert(format!("enum class {name} : int {{ {} }};\n", Vec::from_iter(variants).join(", ")));
    }

    /// Makes the compile fail unless `condition` holds.
    pub fn assert(&mut self, condition: &str) {
        self.assertions.insert(format!("static_assert({condition}, \"Rust expects {condition}\");\n"));
    }

    /// Checks the field of `owner` that is an `F` at this `offset`.
    pub fn check_field<F: CudaType>(&mut self, owner: &str, field: &str, offset: usize) {
        let expected = F::declare(self);
        self.assert(&format!("OFFSET_OF({owner}, {field}) == {offset}"));
        self.assert(&format!("IS_SAME<InRust<decltype({owner}::{field})>, {expected}>"));
    }

    /// Checks the size of `name`, and that it has no more `fields`: one more could hide in its padding.
    pub fn check_struct(&mut self, name: &str, size: usize, fields: &[&str]) {
        self.assert(&format!("sizeof({name}) == {size}"));
        let fields = fields.join(", ");
        let unpack =
            format!("inline void unpack(const {name}& all) {{ [[maybe_unused]] auto& [{fields}] = all; }}\n");
        self.assertions.insert(unpack);
    }
}

/// A type that a kernel can take, with the same layout on both sides.
pub(crate) trait CudaType: Copy {
    /// Adds what defines or checks the type, and returns its name in CUDA.
    fn declare(interface: &mut Interface) -> String;
}

/// A value that a kernel is compiled with.
pub(crate) trait Setting {
    /// Adds what defines its type, and returns it as a CUDA expression of that type.
    fn literal(self, interface: &mut Interface) -> String;
}

macro_rules! scalars {
    ($($rust:ty => $cuda:literal),*) => {$(
        impl CudaType for $rust {
            fn declare(_: &mut Interface) -> String {
                $cuda.into()
            }
        }
    )*};
}

// A u64 also matches a pointer, since that is how the host holds an address on the device.
scalars!(i32 => "int", u32 => "uint32", i64 => "int64", u64 => "uint64", f32 => "float");

impl<T: CudaType, const COUNT: usize> CudaType for [T; COUNT] {
    fn declare(interface: &mut Interface) -> String {
        format!("Array<{}, {COUNT}>", T::declare(interface))
    }
}

impl CudaType for CUtensorMap {
    fn declare(interface: &mut Interface) -> String {
        interface.assert(&format!("sizeof(TensorMap) == {}", size_of::<Self>()));
        "TensorMap".into()
    }
}

impl Setting for bool {
    fn literal(self, _: &mut Interface) -> String {
        self.to_string()
    }
}

impl Setting for usize {
    fn literal(self, _: &mut Interface) -> String {
        self.to_string()
    }
}

/// A dtype as a kernel takes it at run time.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct DTypeCode(i32);

impl DTypeCode {
    pub fn of(dtype: DType) -> Self {
        Self(ElementType::of(dtype) as i32)
    }
}

impl CudaType for DTypeCode {
    fn declare(interface: &mut Interface) -> String {
        let names = ElementType::ALL.iter().map(|dtype| format!("{dtype:?}"));
        interface.define_enum("DType", names.chain(["Any".into()]));
        for &dtype in ElementType::ALL {
            let (code, size) = (Self::of(dtype).0, dtype.size());
            interface
                .assert(&format!("(int)DType::{dtype:?} == {code} && size_of(DType::{dtype:?}) == {size}"));
        }
        "DType".into()
    }
}

/// `None` is `DType::Any`, a dtype that the kernel learns at run time.
impl Setting for Option<DType> {
    fn literal(self, _: &mut Interface) -> String {
        self.map_or("DType::Any".into(), |dtype| format!("DType::{dtype:?}"))
    }
}

impl Setting for DType {
    fn literal(self, interface: &mut Interface) -> String {
        Some(self).literal(interface)
    }
}

/// Declares a `repr(C)` struct that the kernels define under the same name.
macro_rules! cuda_struct {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty,)+
    }) => {
        $(#[$attribute])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)+
        }

        impl $crate::jit::CudaType for $name {
            fn declare(interface: &mut $crate::jit::Interface) -> String {
                let name = stringify!($name);
                interface.check_struct(name, size_of::<Self>(), &[$(stringify!($field)),+]);
                $(interface.check_field::<$type>(name, stringify!($field), std::mem::offset_of!(Self, $field));)+
                name.into()
            }
        }
    };
}
pub(crate) use cuda_struct;

/// Declares an enum for both sides. It can be a setting or a parameter.
macro_rules! cuda_enum {
    ($(#[$attribute:meta])* $visibility:vis enum $name:ident { $($(#[$variant_attribute:meta])* $variant:ident,)+ }) => {
        $(#[$attribute])*
        #[repr(i32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $visibility enum $name {
            $($(#[$variant_attribute])* $variant,)+
        }

        impl $crate::jit::CudaType for $name {
            fn declare(interface: &mut $crate::jit::Interface) -> String {
                interface.define_enum(stringify!($name), [$(stringify!($variant).into()),+]);
                stringify!($name).into()
            }
        }

        impl $crate::jit::Setting for $name {
            fn literal(self, interface: &mut $crate::jit::Interface) -> String {
                format!("{}::{self:?}", <Self as $crate::jit::CudaType>::declare(interface))
            }
        }
    };
}
pub(crate) use cuda_enum;

/// The parameters of an entry point: a tuple of [`CudaType`]s.
pub(crate) trait Parameters: Copy {
    /// Declares each, and returns their names in CUDA.
    fn declare(interface: &mut Interface) -> Vec<String>;

    /// Calls `body` with a pointer to each, which is how the driver takes them.
    fn with_pointers<R>(self, body: impl FnOnce(&mut [*mut c_void]) -> R) -> R;
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($part:ident)+) => {
        impl<$($part: CudaType),+> Parameters for ($($part,)+) {
            fn declare(interface: &mut Interface) -> Vec<String> {
                vec![$($part::declare(interface)),+]
            }

            #[allow(non_snake_case)]
            fn with_pointers<R>(self, body: impl FnOnce(&mut [*mut c_void]) -> R) -> R {
                let ($(mut $part,)+) = self;
                body(&mut [$((&raw mut $part).cast()),+])
            }
        }
    };
}

tuples!(A B C D E F G H);
